# Makes way for manifests/beside-operator.
#   kubectl patch clusterpolicy cluster-policy --type merge --patch-file disable-plugin.yaml
spec:
  sandboxDevicePlugin:
    enabled: false
