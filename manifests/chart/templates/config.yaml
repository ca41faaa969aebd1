{{- range $name, $values := include "groups" . | fromJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ $.Values.namespace | quote }}
data:
  config.yaml: {{ kindIs "string" $values.config | ternary $values.config (toYaml $values.config) | quote }}
{{- end }}
