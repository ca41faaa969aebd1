apiVersion: v1
kind: ConfigMap
metadata:
  name: kubevirt-gpu-plugin
  namespace: {{ .Values.namespace | quote }}
data:
  config.yaml: {{ kindIs "string" .Values.config | ternary .Values.config (toYaml .Values.config) | quote }}
