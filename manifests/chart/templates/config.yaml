{{- range $name, $values := include "groups" . | fromJson }}
{{- $config := $values.config | default "" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ $.Values.namespace | quote }}
data:
  config.yaml: {{ kindIs "string" $config | ternary $config (toYaml $config) | quote }}
{{- end }}
