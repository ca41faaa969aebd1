{{- $driverMount := eq .Values.driverRoot "/" | ternary "/" (dir .Values.driverRoot) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kubevirt-gpu-plugin
  namespace: {{ .Values.namespace | quote }}
  labels:
    app.kubernetes.io/name: kubevirt-gpu-plugin
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kubevirt-gpu-plugin
  # No surge: a second pod on a node waits for the first, and would never turn ready.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kubevirt-gpu-plugin
    spec:
      serviceAccountName: kubevirt-gpu-plugin
      automountServiceAccountToken: {{ .Values.kubeApi }}
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 10
      {{- if .Values.privileged }}
      hostPID: true  # to see the vGPU manager, and a QEMU that outlived its pod
      {{- end }}
      nodeSelector:
        {{- merge (dict) .Values.nodeSelector (dict "kubernetes.io/os" "linux") | toYaml | nindent 8 }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: plugin
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          # Variables, not arguments, so that commands run with `kubectl exec` see them too.
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: DEVICEPLUGIN_DEV_DIR, value: /host/dev}
            - {name: DEVICEPLUGIN_STATE_DIR, value: /var/lib/kubevirt-gpu-plugin}
            - {name: DEVICEPLUGIN_CONFIG, value: /etc/kubevirt-gpu-plugin/config.yaml}
            - {name: DEVICEPLUGIN_HTTP_ADDRESS, value: ":{{ .Values.httpPort }}"}
            - {name: DEVICEPLUGIN_KUBE_API, value: "{{ .Values.kubeApi }}"}
            {{- if .Values.privileged }}
            - {name: DEVICEPLUGIN_DRIVER_ROOT, value: {{ printf "/host/driver/%s" (base .Values.driverRoot) | clean | quote }}}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.httpPort }}}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0  # the kubelet's sockets are root's
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
            {{- if .Values.openshift }}
            seLinuxOptions: {type: spc_t}
            {{- end }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/kubevirt-gpu-plugin}
            - {name: config, mountPath: /etc/kubevirt-gpu-plugin, readOnly: true}
            # All of /dev, because vfio, iommu and egm* come and go. No device in it can be opened
            # without privilege, and the host's shared memory is covered up.
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: nothing, mountPath: /host/dev/shm, readOnly: true}
            {{- if .Values.privileged }}
            - {name: sys, mountPath: /sys}
            - {name: driver, mountPath: /host/driver, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
      volumes:
        - {name: device-plugins, hostPath: {path: "{{ .Values.kubeletRoot }}/device-plugins", type: Directory}}
        - {name: pod-resources, hostPath: {path: "{{ .Values.kubeletRoot }}/pod-resources", type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: {{ .Values.stateDir | quote }}, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: kubevirt-gpu-plugin, optional: true}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: nothing, emptyDir: {}}
        {{- if .Values.privileged }}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: driver, hostPath: {path: {{ $driverMount | quote }}, type: DirectoryOrCreate}}
        {{- end }}
