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
      - {series: 'deviceplugin_device_holder{node="n", gpu="g1", device="a", holder_namespace="ns", holder_pod="p", holder_vm="db", source="pod-resources"}', values: 1+0x40}
      - {series: 'deviceplugin_device_holder{node="n", gpu="g1", device="b", source="checkpoint"}', values: 1+0x40}
      - {series: 'deviceplugin_device_holder{node="n", gpu="g3", device="d", holder_namespace="ns", holder_pod="q", source="pod-resources"}', values: 1+0x40}
      - {series: 'deviceplugin_device_finding{node="n", gpu="g4", device="e", reason="gone", severity="unhealthy"}', values: 1+0x40}
      - {series: 'deviceplugin_device_planned{node="n", gpu="g4", device="e"}', values: 1+0x40}
      - {series: 'deviceplugin_card_problem{node="n", gpu="g5", reason="card-missing"}', values: 1+0x40}
      - {series: 'deviceplugin_card_problem{node="n", gpu="g6", reason="card-idle"}', values: 1+0x40}
      - {series: 'deviceplugin_card_problem{node="n", gpu="g8", reason="not-as-declared"}', values: 1+0x40}
      - {series: 'deviceplugin_card_problem{node="n", gpu="g7", reason="off-bus"}', values: 1+0x40}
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
            exp_annotations:
              summary: "GPU g1 on n is Unhealthy: xid-fatal"
              description: "The kubelet on n is told that GPU g1 is Unhealthy, for the reason xid-fatal. VM ns/db holds it."
              runbook: docs/runbooks.md#a-gpu-is-unhealthy
      - alertname: GPUFailedUnderVM
        eval_time: 3m
        exp_alerts:
          - exp_labels: {node: "n", gpu: g1, holder_namespace: ns, holder_pod: p, holder_vm: db, severity: critical}
            exp_annotations:
              summary: "GPU g1 failed under ns/p"
              description: "GPU g1 on n has failed under VM ns/db. Reasons: xid-fatal."
              runbook: docs/runbooks.md#a-gpu-is-unhealthy
      - alertname: GPUFlapping
        eval_time: 10m
        exp_alerts:
          - exp_labels: {node: "n", gpu: g3, severity: warning}
            exp_annotations:
              summary: "GPU g3 on n keeps failing"
              description: "GPU g3 on n has had repeated hardware faults (held-down). No VM is known to hold it."
              runbook: docs/runbooks.md#replacing-a-card
      - {alertname: GPUFlapping, eval_time: 35m, exp_alerts: []}
      - alertname: GPUResourceNotRegistered
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: "n", resource: lost, severity: critical}
            exp_annotations:
              summary: "The kubelet on n is not being told about lost"
              description: "No VM can get lost on n, because it is not registered with the kubelet."
              runbook: docs/runbooks.md#the-plugin-needs-attention
      - alertname: GPUPluginConfigInvalid
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: "n", severity: warning}
            exp_annotations:
              summary: "The GPU plugin on n is running on its last good configuration"
              description: "The configuration file on n is bad or missing. Running VMs are not affected."
              runbook: docs/runbooks.md#the-plugin-needs-attention
      - alertname: GPUCoverageReduced
        eval_time: 31m
        exp_alerts:
          - exp_labels: {node: "n", source: nvml, severity: info}
            exp_annotations:
              summary: "The GPU plugin on n cannot fully use nvml"
              description: "Faults on n may go unseen, because nvml does not fully work. Running VMs are not affected."
              runbook: docs/runbooks.md#the-plugin-needs-attention
      - alertname: GPUPluginDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {node: "n", severity: critical}
            exp_annotations:
              summary: "The GPU plugin on n does not answer"
              description: "Prometheus cannot scrape the plugin on n. Running VMs keep their GPUs, but new ones may get none."
              runbook: docs/runbooks.md#the-plugin-needs-attention
      - alertname: GPUMissing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {node: "n", gpu: g5, reason: card-missing, severity: warning}
            exp_annotations:
              summary: "Card g5 is missing from n"
              description: "n has had a card at g5, and it is gone (card-missing). No VM is known to hold it."
              runbook: docs/runbooks.md#replacing-a-card
      - alertname: GPUServesNothing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {node: "n", gpu: g6, reason: card-idle, severity: warning}
            exp_annotations:
              summary: "Card g6 on n no longer serves VMs"
              description: "Card g6 on n used to serve VMs, and now serves nothing (card-idle). No VM is known to hold it."
              runbook: docs/runbooks.md#a-card-serves-nothing
      - alertname: GPUFailedWhileIdle
        eval_time: 3m
        exp_alerts:
          - exp_labels: {node: "n", gpu: g7, reason: off-bus, severity: warning}
            exp_annotations:
              summary: "Card g7 on n has failed: off-bus"
              description: "Card g7 on n offers nothing, and has the fault off-bus. No VM is known to hold it."
              runbook: docs/runbooks.md#a-gpu-is-unhealthy
      - alertname: GPUNotAsDeclared
        eval_time: 11m
        exp_alerts:
          - exp_labels: {node: "n", gpu: g8, reason: not-as-declared, severity: warning}
            exp_annotations:
              summary: "Card g8 on n is not as the configuration declares"
              description: "Card g8 on n differs from its rule, and nothing is changing that (not-as-declared). No VM is known to hold it."
              runbook: docs/runbooks.md#a-card-is-not-as-declared
  - interval: 1m
    input_series:
      - {series: 'deviceplugin_card_waiting_since_seconds{node="n",gpu="g1"}', values: 0+0x1500}
      - {series: 'deviceplugin_card_waiting_since_seconds{node="n",gpu="g2"}', values: 7200+0x1500}
    alert_rule_test:
      - {alertname: GPURolloutStalled, eval_time: 23h, exp_alerts: []}
      - alertname: GPURolloutStalled
        eval_time: 25h
        exp_alerts:
          - exp_labels: {node: "n", gpu: g1, severity: warning}
            exp_annotations:
              summary: "Card g1 on n has waited a day for its change"
              description: "Card g1 on n differs from its rule, and has waited for over a day. No VM is known to hold it."
              runbook: docs/runbooks.md#a-rollout-has-stalled
  - interval: 1m
    input_series:
      - {series: 'deviceplugin_vgpu_licensed{node="n",gpu="g1",device="a",holder_namespace="ns",holder_vm="db"}', values: 0+0x20}
      - {series: 'deviceplugin_vgpu_licensed{node="n",gpu="g1",device="b"}', values: 0+0x5 1+0x15}
      - {series: deviceplugin_evacuation_stopped, values: 0+0x5 1+0x15}
    alert_rule_test:
      - alertname: GPUUnlicensed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {node: "n", gpu: g1, device: a, holder_namespace: ns, holder_vm: db, severity: warning}
            exp_annotations:
              summary: "A vGPU of g1 on n has no licence"
              description: "NVIDIA slows an unlicensed vGPU down. VM ns/db has it."
              runbook: docs/runbooks.md#a-vgpu-has-no-licence
      - {alertname: GPUEvacuationStopped, eval_time: 4m, exp_alerts: []}
      - alertname: GPUEvacuationStopped
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "VMs are no longer moved off failed GPUs"
              description: "The evacuator has stopped because GPUs failed on many nodes at once, or it cannot finish a round."
              runbook: docs/runbooks.md#evacuation-has-stopped
