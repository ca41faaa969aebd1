rule_files: [../../manifests/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'deviceplugin_device_finding{node="n", gpu="g1", device="a", reason="xid-fatal", severity="unhealthy"}', values: 1+0x40}
      - {series: 'deviceplugin_device_finding{node="n", gpu="g1", device="b", reason="xid-fatal", severity="unhealthy"}', values: 1+0x40}
      - {series: 'deviceplugin_device_finding{node="n", gpu="g2", device="c", reason="cordoned", severity="unhealthy"}', values: 1+0x40}
      - {series: 'deviceplugin_device_finding{node="n", gpu="g3", device="d", reason="held-down", severity="warning"}', values: 1 stale}
      - {series: 'deviceplugin_device_healthy{node="n", gpu="g1", device="a"}', values: 0+0x40}
      - {series: 'deviceplugin_device_healthy{node="n", gpu="g1", device="b"}', values: 0+0x40}
      - {series: 'deviceplugin_device_healthy{node="n", gpu="g3", device="d"}', values: 1+0x40}
      - {series: 'deviceplugin_device_holder{node="n", gpu="g1", device="a", holder_namespace="ns", holder_pod="p", source="pod-resources"}', values: 1+0x40}
      - {series: 'deviceplugin_device_holder{node="n", gpu="g1", device="b", source="checkpoint"}', values: 1+0x40}
      - {series: 'deviceplugin_device_holder{node="n", gpu="g3", device="d", holder_namespace="ns", holder_pod="q", source="pod-resources"}', values: 1+0x40}
      - {series: 'deviceplugin_resource_registered{node="n", resource="lost"}', values: 0+0x40}
      - {series: 'deviceplugin_resource_registered{node="n", resource="restarted"}', values: 1 0 1+0x40}
      - {series: 'deviceplugin_config_valid{node="n"}', values: 0+0x40}
      - {series: 'deviceplugin_config_valid{node="fine"}', values: 1+0x40}
      - {series: 'deviceplugin_source_state{node="n", source="nvml", state="reduced"}', values: 1+0x40}
      - {series: 'deviceplugin_source_state{node="n", source="kernel-log", state="reduced"}', values: 1+0x40}
      - {series: 'up{node="n", job="kubevirt-gpu-plugin"}', values: 0+0x40}
      - {series: 'up{node="fine", job="kubevirt-gpu-plugin"}', values: 1+0x40}
    alert_rule_test:
      - {alertname: GPUUnhealthy, eval_time: 1m, exp_alerts: []}
      - alertname: GPUUnhealthy
        eval_time: 3m
        exp_alerts:
          - exp_labels: {node: "n", gpu: g1, reason: xid-fatal, severity: warning}
            exp_annotations: {summary: "GPU g1 on n is Unhealthy: xid-fatal"}
      - alertname: GPUFailedUnderVM
        eval_time: 3m
        exp_alerts:
          - exp_labels: {node: "n", gpu: g1, holder_namespace: ns, holder_pod: p, severity: critical}
            exp_annotations: {summary: GPU g1 failed under ns/p}
      - alertname: GPUFlapping
        eval_time: 10m
        exp_alerts:
          - exp_labels: {node: "n", gpu: g3, severity: warning}
            exp_annotations: {summary: GPU g3 on n keeps failing}
      - {alertname: GPUFlapping, eval_time: 35m, exp_alerts: []}
      - alertname: GPUResourceNotRegistered
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: "n", resource: lost, severity: critical}
            exp_annotations: {summary: The kubelet on n is not being told about lost}
      - alertname: GPUPluginConfigInvalid
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: "n", severity: warning}
            exp_annotations: {summary: The GPU plugin on n is running on its last good configuration}
      - alertname: GPUCoverageReduced
        eval_time: 31m
        exp_alerts:
          - exp_labels: {node: "n", source: nvml, severity: info}
            exp_annotations: {summary: The GPU plugin on n cannot fully use nvml}
      - alertname: GPUPluginDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: "n", severity: critical}
            exp_annotations: {summary: The GPU plugin on n does not answer}
