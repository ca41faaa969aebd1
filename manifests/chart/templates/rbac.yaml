apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubevirt-gpu-plugin
  namespace: {{ .Values.namespace | quote }}
{{- if .Values.kubeApi }}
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
    namespace: {{ .Values.namespace | quote }}
{{- end }}
