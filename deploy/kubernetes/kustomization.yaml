apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
# The ConfigMap's name gets a hash of the file, so that an edit rolls the pods.
configMapGenerator:
  - name: relight
    files: [config.toml]
images:
  - name: relight
    newName: registry.example.com/relight
    newTag: 0.1.0
