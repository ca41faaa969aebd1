# Created with Pod Security labels that admit host paths, unless it is the release's own namespace.
namespace: kubevirt-gpu-plugin
createNamespace: true
# The name of every object. A second release needs its own, and another namespace or `createNamespace: false`.
nameOverride: ""

image:
  # No image is published: build the Dockerfile and push it to a registry of yours.
  repository: localhost/kubevirt-gpu-plugin
  tag: ""  # the chart's appVersion
  digest: ""  # sha256:...; it wins over the tag
  pullPolicy: IfNotPresent
  pullSecrets: []

# The configuration file; see docs/configuration.md. Changes apply without a restart.
# It can be text, or structured. Only a structured one is checked at install time.
config:
# A `dra` key in a configuration adds DRA's mounts, rights and DeviceClasses; see docs/dra.md. This names the driver.
draDriver: kubevirt-gpu.internal

# For vGPU hosts, provisioning and repair: the kernel log, /dev/nvidia*, writable sysfs and the driver's root.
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
# The labels by which your Prometheus selects them, such as `release: kube-prometheus-stack`.
podMonitorLabels: {}
ruleLabels: {}

nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}

# From docs/performance.md. The limit leaves room for NVML's helpers and a `kubectl exec`.
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {cpu: "1", memory: 384Mi}

# {type: OnDelete}, or {rollingUpdate: {maxUnavailable: 10%}}. The default is one node at a time.
updateStrategy: {}
priorityClassName: system-node-critical
# Of the DaemonSet, and of its pods.
labels: {}
annotations: {}
podLabels: {}
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# A DaemonSet for each name, in place of the single one. A group overrides the values above that concern a pod.
# Maps are merged, except config, affinity and updateStrategy, which are replaced. For example:
#   hgx: {nodeSelector: {gpu: hgx}}
#   vgpu: {nodeSelector: {gpu: l40s}, privileged: true}
nodeGroups: {}
