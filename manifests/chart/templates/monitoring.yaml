{{- if include "on" .Values.monitoring }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "name" . }}
  namespace: {{ .Values.namespace | quote }}
  {{- with .Values.podMonitorLabels }}
  labels:
    {{- include "strings" . | nindent 4 }}
  {{- end }}
spec:
  selector:
    {{- if .Values.nodeGroups }}
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: {{ include "groups" . | fromJson | keys | sortAlpha | toJson }}}
    {{- else }}
    matchLabels:
      app.kubernetes.io/name: {{ include "name" . }}
    {{- end }}
  podMetricsEndpoints:
    - port: http
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        # Without the pod's key, the metrics name no VM.
        - {sourceLabels: [__meta_kubernetes_pod_annotation_kubevirt_gpu_plugin_read_key], targetLabel: __param_key}
        - {replacement: kubevirt-gpu-plugin, targetLabel: job}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "name" . }}
  namespace: {{ .Values.namespace | quote }}
  {{- with .Values.ruleLabels }}
  labels:
    {{- include "strings" . | nindent 4 }}
  {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "name" . }}-dashboard
  namespace: {{ .Values.namespace | quote }}
  labels:
    grafana_dashboard: "1"
data:
  kubevirt-gpu-plugin.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
