apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
images:
  - name: hybridproxy
    newName: registry.example.com/hybridproxy  # build deploy/Dockerfile and push it here
    newTag: 0.3.0
configMapGenerator:
  - name: hybridproxy
    files:
      - hybrid.yaml
    options:
      disableNameSuffixHash: true  # so that an edit reaches the running pods, with no restart
