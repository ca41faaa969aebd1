# Runs this plugin in the GPU Operator's own DaemonSet.
#   kubectl patch clusterpolicy cluster-policy --type merge --patch-file replace-image.yaml
spec:
  sandboxDevicePlugin:
    enabled: true
    repository: localhost  # your registry
    image: kubevirt-gpu-plugin
    version: 0.1.0
