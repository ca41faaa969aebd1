groups:
  - name: kubevirt-gpu-plugin
    rules:
      - alert: GPUUnhealthy
        expr: count by (node, gpu, reason) (deviceplugin_device_finding{severity="unhealthy", reason!~"cordoned|group-in-use"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node }} is Unhealthy: {{ $labels.reason }}"
      - alert: GPUFailedUnderVM
        expr: >-
          count by (node, gpu, holder_namespace, holder_pod)
          (deviceplugin_device_holder{source="pod-resources"} and on (node, device) (deviceplugin_device_healthy == 0))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} failed under {{ $labels.holder_namespace }}/{{ $labels.holder_pod }}"
      - alert: GPUFlapping
        expr: max by (node, gpu) (max_over_time(deviceplugin_device_finding{reason="held-down"}[30m]))
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node }} keeps failing"
      - alert: GPUResourceNotRegistered
        expr: min by (node, resource) (deviceplugin_resource_registered) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The kubelet on {{ $labels.node }} is not being told about {{ $labels.resource }}"
      - alert: GPUPluginConfigInvalid
        expr: min by (node) (deviceplugin_config_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The GPU plugin on {{ $labels.node }} is running on its last good configuration"
      - alert: GPUCoverageReduced
        expr: max by (node, source) (deviceplugin_source_state{state="reduced", source!~"kernel-log|config"})
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The GPU plugin on {{ $labels.node }} cannot fully use {{ $labels.source }}"
      - alert: GPUPluginDown
        expr: max by (node) (up{job="kubevirt-gpu-plugin"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The GPU plugin on {{ $labels.node }} does not answer"
