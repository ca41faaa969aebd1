# Rendered from manifests/chart by hack/gen-manifests.
---
apiVersion: v1
kind: Namespace
metadata:
  name: "kubevirt-gpu-plugin"
  labels:
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
    security.openshift.io/scc.podSecurityLabelSync: "false"
