{{- range $name, $values := include "groups" . | fromJson }}
{{- /* Text is passed on as it is, so that the plugin can tell a failed export from "{}". */}}
{{- $config := kindIs "string" $values.config | ternary $values.config ($values.config | default dict) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ $.Values.namespace | quote }}
data:
  config.yaml: {{ kindIs "string" $config | ternary $config (toYaml $config) | quote }}
{{- end }}
