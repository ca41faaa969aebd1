# Makes way for manifests/beside-operator, where Helm does not own the ClusterPolicy, as on OpenShift.
#   kubectl patch clusterpolicy NAME --type merge --patch-file disable-plugin.yaml
# If Helm installed the Operator, a patch breaks its next upgrade. Put what is under `spec` in its values instead.
spec:
  sandboxDevicePlugin:
    enabled: false
