# Created with Pod Security labels that admit host paths, unless it is the release's own namespace.
namespace: kubevirt-gpu-plugin

image:
  # No image is published: build the Dockerfile and push it to a registry of yours.
  repository: localhost/kubevirt-gpu-plugin
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# The configuration file, as text; see docs/configuration.md. Changes apply without a restart.
config: ""

# For vGPU hosts and repair: the kernel log, /dev/nvidia*, writable sysfs and the driver's root.
privileged: false
# With `privileged`: / for a driver installed on the node, /run/nvidia/driver for the GPU Operator's.
driverRoot: /

kubeletRoot: /var/lib/kubelet
stateDir: /var/lib/kubevirt-gpu-plugin
httpPort: 9449

# Events and the Node condition.
kubeApi: true
# Confines each pod to its own Node and our condition. Needs Kubernetes 1.30.
admissionPolicy: true
# A SecurityContextConstraints, and an SELinux type that may use the kubelet's sockets.
openshift: false
# A PodMonitor, alert rules and a Grafana dashboard. Needs the Prometheus Operator.
monitoring: false

nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}

# From docs/performance.md. The limit leaves room for NVML's helpers and a `kubectl exec`.
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {cpu: "1", memory: 384Mi}
