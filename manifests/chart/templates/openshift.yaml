{{- if .Values.openshift }}
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: kubevirt-gpu-plugin
users: ["system:serviceaccount:{{ .Values.namespace }}:kubevirt-gpu-plugin"]
allowHostDirVolumePlugin: true
allowHostIPC: false
allowHostNetwork: false
allowHostPorts: false
allowHostPID: {{ .Values.privileged }}
allowPrivilegedContainer: {{ .Values.privileged }}
allowPrivilegeEscalation: {{ .Values.privileged }}
readOnlyRootFilesystem: true
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
seccompProfiles: ["*"]
volumes: [configMap, emptyDir, hostPath, projected]
{{- end }}
