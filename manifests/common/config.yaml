# Rendered from manifests/chart by hack/gen-manifests.
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kubevirt-gpu-plugin
  namespace: "kubevirt-gpu-plugin"
data:
  config.yaml: ""
