# Rendered from manifests/chart by hack/gen-manifests.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubevirt-gpu-plugin
  namespace: "kubevirt-gpu-plugin"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubevirt-gpu-plugin
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # The policy allows only dry runs, on the VMs' pods of its own node.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubevirt-gpu-plugin
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubevirt-gpu-plugin
subjects:
  - kind: ServiceAccount
    name: kubevirt-gpu-plugin
    namespace: "kubevirt-gpu-plugin"
---
# Each pod writes its read key in an annotation on itself. This right cannot change what a pod runs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubevirt-gpu-plugin
  namespace: "kubevirt-gpu-plugin"
rules:
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubevirt-gpu-plugin
  namespace: "kubevirt-gpu-plugin"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kubevirt-gpu-plugin
subjects:
  - kind: ServiceAccount
    name: kubevirt-gpu-plugin
    namespace: "kubevirt-gpu-plugin"
