apiVersion: v1
kind: Service
metadata:
  name: relight
spec:
  selector:
    app.kubernetes.io/name: relight
  ports:
    - name: http
      port: 8080
      targetPort: http
