# Serves the storage layout of KServe's TorchServe runtime: config/config.properties and model-store/.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: relight
spec:
  annotations:
    prometheus.kserve.io/port: "8082"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: pytorch
      version: "1"
      autoSelect: false
  protocolVersions: [v1, v2]
  containers:
    - name: kserve-container
      image: registry.example.com/relight:0.1.0
      args:
        - torchserve
        - --start
        - --model-store=/mnt/models/model-store
        - --ts-config=/mnt/models/config/config.properties
        - --no-config-snapshots
        - --disable-token-auth
      # These beat the file, whose ports were chosen to sit behind KServe's wrapper. There is none here.
      env:
        - name: RELIGHT_INFERENCE_ADDRESS
          value: http://0.0.0.0:8080
        - name: RELIGHT_MANAGEMENT_ADDRESS
          value: http://127.0.0.1:8081
        - name: RELIGHT_METRICS_ADDRESS
          value: http://0.0.0.0:8082
        # A job would be known to one pod, and go when it does. To take jobs, raise this and set RELIGHT_JOB_DATABASE.
        - name: RELIGHT_MAX_JOBS
          value: "0"
        # For handlers written for protocol v2, set this to kservev2 in the InferenceService.
        - name: RELIGHT_SERVICE_ENVELOPE
          value: kserve
      ports:
        - containerPort: 8080
      readinessProbe:
        httpGet: {path: /readyz, port: 8080}
      livenessProbe:
        httpGet: {path: /livez, port: 8080}
        timeoutSeconds: 5
        failureThreshold: 6
      resources:
        requests:
          cpu: "1"
          memory: 2Gi
        limits:
          cpu: "1"
          memory: 2Gi
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
