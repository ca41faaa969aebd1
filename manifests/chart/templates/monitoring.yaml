{{- if .Values.monitoring }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kubevirt-gpu-plugin
  namespace: {{ .Values.namespace | quote }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kubevirt-gpu-plugin
  podMetricsEndpoints:
    - port: http
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {replacement: kubevirt-gpu-plugin, targetLabel: job}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: kubevirt-gpu-plugin
  namespace: {{ .Values.namespace | quote }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kubevirt-gpu-plugin-dashboard
  namespace: {{ .Values.namespace | quote }}
  labels:
    grafana_dashboard: "1"
data:
  kubevirt-gpu-plugin.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
