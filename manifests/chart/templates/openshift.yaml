{{- if include "on" .Values.openshift }}
{{- $privileged := include "anyPrivileged" . | empty | not }}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: {{ include "name" . }}
users: ["system:serviceaccount:{{ .Values.namespace }}:{{ include "name" . }}"]
allowedCapabilities: [SYSLOG]
allowHostDirVolumePlugin: true
allowHostIPC: false
allowHostNetwork: false
allowHostPorts: false
allowHostPID: {{ $privileged }}
allowPrivilegedContainer: {{ $privileged }}
allowPrivilegeEscalation: {{ $privileged }}
readOnlyRootFilesystem: true
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: ["*"]
volumes: [configMap, emptyDir, hostPath, projected, secret]
{{- end }}
