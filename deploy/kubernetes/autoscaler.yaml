apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: relight
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: relight
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # Needs prometheus-adapter, with the rule in docs/deployment.md.
    - type: Pods
      pods:
        metric:
          name: relight_queue_depth
        target:
          type: AverageValue
          averageValue: "8"
    # Pods that just keep up have empty queues. This keeps them from being scaled away.
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 70
  behavior:
    scaleDown:
      policies:
        - type: Pods
          value: 1
          periodSeconds: 60
