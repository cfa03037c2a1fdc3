apiVersion: apps/v1
kind: Deployment
metadata:
  name: relight
spec:
  # No replicas here: the autoscaler owns that number.
  selector:
    matchLabels:
      app.kubernetes.io/name: relight
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: relight
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8082"
    spec:
      # preStop's 5 s, shutdown_timeout's 25 s, and 10 s to stop the workers.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: relight
          image: relight
          args: [uvicorn, "app.main:app"]
          env:
            - name: RELIGHT_CONFIG
              value: /etc/relight/config.toml
          ports:
            - name: http
              containerPort: 8080
            - name: metrics
              containerPort: 8082
          resources:
            requests:
              cpu: "2"
              memory: 2Gi
            limits:
              cpu: "2" # torch's threads are fitted to this.
              memory: 2Gi
          # /livez answers while models load, so a slow load is never taken for a hang.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests keep coming until every node has heard that the pod is leaving.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/relight
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: config
          configMap:
            name: relight
        # It outlasts a restart, so the next server can say which model crashed the last one.
        - name: tmp
          emptyDir: {}
