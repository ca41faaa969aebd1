groups:
  - name: kubevirt-gpu-plugin
    rules:
      - alert: GPUUnhealthy
        expr: >-
          count by (node, gpu, reason) (deviceplugin_device_finding{severity="unhealthy", reason!~"cordoned|group-in-use"}
          unless on (node, device) deviceplugin_device_planned)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node }} is Unhealthy: {{ $labels.reason }}"
          description: >-
            The kubelet on {{ $labels.node }} is told that GPU {{ $labels.gpu }} is Unhealthy, for the reason {{ $labels.reason }}.
            {{- range query (printf "group by (holder_namespace, holder_vm) (deviceplugin_device_holder{node='%s',gpu='%s',holder_vm!=''})" $labels.node $labels.gpu) }}
            VM {{ .Labels.holder_namespace }}/{{ .Labels.holder_vm }} holds it.{{ else }} No VM is known to hold it.{{ end }}
          runbook: docs/runbooks.md#a-gpu-is-unhealthy
      - alert: GPUFailedUnderVM
        expr: >-
          count by (node, gpu, holder_namespace, holder_pod, holder_vm)
          (deviceplugin_device_holder{source=~"pod-resources|dra"} and on (node, device) (deviceplugin_device_healthy == 0))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} failed under {{ $labels.holder_namespace }}/{{ $labels.holder_pod }}"
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.node }} has failed under VM {{ $labels.holder_namespace }}/{{ or $labels.holder_vm $labels.holder_pod }}. Reasons:
            {{- range query (printf "group by (reason) (deviceplugin_device_finding{node='%s',gpu='%s',severity='unhealthy'})" $labels.node $labels.gpu) }}
            {{ .Labels.reason }}{{ end }}.
          runbook: docs/runbooks.md#a-gpu-is-unhealthy
      - alert: GPUMissing
        expr: max by (node, gpu, reason) (deviceplugin_card_problem{reason="card-missing"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.gpu }} is missing from {{ $labels.node }}"
          description: >-
            {{ $labels.node }} has had a card at {{ $labels.gpu }}, and it is gone ({{ $labels.reason }}).
            {{- range query (printf "group by (holder_namespace, holder_vm) (deviceplugin_device_holder{node='%s',gpu='%s',holder_vm!=''})" $labels.node $labels.gpu) }}
            VM {{ .Labels.holder_namespace }}/{{ .Labels.holder_vm }} holds it.{{ else }} No VM is known to hold it.{{ end }}
          runbook: docs/runbooks.md#replacing-a-card
      - alert: GPUFailedWhileIdle
        expr: max by (node, gpu, reason) (deviceplugin_card_problem{reason!~"card-missing|card-idle|not-as-declared"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.gpu }} on {{ $labels.node }} has failed: {{ $labels.reason }}"
          description: >-
            Card {{ $labels.gpu }} on {{ $labels.node }} offers nothing, and has the fault {{ $labels.reason }}.
            {{- range query (printf "group by (holder_namespace, holder_vm) (deviceplugin_device_holder{node='%s',gpu='%s',holder_vm!=''})" $labels.node $labels.gpu) }}
            VM {{ .Labels.holder_namespace }}/{{ .Labels.holder_vm }} holds it.{{ else }} No VM is known to hold it.{{ end }}
          runbook: docs/runbooks.md#a-gpu-is-unhealthy
      - alert: GPUServesNothing
        expr: max by (node, gpu, reason) (deviceplugin_card_problem{reason="card-idle"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.gpu }} on {{ $labels.node }} no longer serves VMs"
          description: >-
            Card {{ $labels.gpu }} on {{ $labels.node }} used to serve VMs, and now serves nothing ({{ $labels.reason }}).
            {{- range query (printf "group by (holder_namespace, holder_vm) (deviceplugin_device_holder{node='%s',gpu='%s',holder_vm!=''})" $labels.node $labels.gpu) }}
            VM {{ .Labels.holder_namespace }}/{{ .Labels.holder_vm }} holds it.{{ else }} No VM is known to hold it.{{ end }}
          runbook: docs/runbooks.md#a-card-serves-nothing
      - alert: GPUNotAsDeclared
        expr: max by (node, gpu, reason) (deviceplugin_card_problem{reason="not-as-declared"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.gpu }} on {{ $labels.node }} is not as the configuration declares"
          description: >-
            Card {{ $labels.gpu }} on {{ $labels.node }} differs from its rule, and nothing is changing that ({{ $labels.reason }}).
            {{- range query (printf "group by (holder_namespace, holder_vm) (deviceplugin_device_holder{node='%s',gpu='%s',holder_vm!=''})" $labels.node $labels.gpu) }}
            VM {{ .Labels.holder_namespace }}/{{ .Labels.holder_vm }} holds it.{{ else }} No VM is known to hold it.{{ end }}
          runbook: docs/runbooks.md#a-card-is-not-as-declared
      - alert: GPURolloutStalled
        expr: max by (node, gpu) (time() - deviceplugin_card_waiting_since_seconds) > 86400
        labels: {severity: warning}
        annotations:
          summary: "Card {{ $labels.gpu }} on {{ $labels.node }} has waited a day for its change"
          description: >-
            Card {{ $labels.gpu }} on {{ $labels.node }} differs from its rule, and has waited for over a day.
            {{- range query (printf "group by (holder_namespace, holder_vm) (deviceplugin_device_holder{node='%s',gpu='%s',holder_vm!=''})" $labels.node $labels.gpu) }}
            VM {{ .Labels.holder_namespace }}/{{ .Labels.holder_vm }} holds it.{{ else }} No VM is known to hold it.{{ end }}
          runbook: docs/runbooks.md#a-rollout-has-stalled
      - alert: GPUFlapping
        expr: >-
          max by (node, gpu) (max_over_time(deviceplugin_device_finding{reason="held-down"}[30m]))
          unless on (node, gpu) deviceplugin_device_planned
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node }} keeps failing"
          description: >-
            GPU {{ $labels.gpu }} on {{ $labels.node }} has had repeated hardware faults (held-down).
            {{- range query (printf "group by (holder_namespace, holder_vm) (deviceplugin_device_holder{node='%s',gpu='%s',holder_vm!=''})" $labels.node $labels.gpu) }}
            VM {{ .Labels.holder_namespace }}/{{ .Labels.holder_vm }} holds it.{{ else }} No VM is known to hold it.{{ end }}
          runbook: docs/runbooks.md#replacing-a-card
      - alert: GPUUnlicensed
        expr: min by (node, gpu, device, holder_namespace, holder_vm) (deviceplugin_vgpu_licensed) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A vGPU of {{ $labels.gpu }} on {{ $labels.node }} has no licence"
          description: >-
            NVIDIA slows an unlicensed vGPU down.
            {{- if $labels.holder_vm }} VM {{ $labels.holder_namespace }}/{{ $labels.holder_vm }} has it.{{ end }}
          runbook: docs/runbooks.md#a-vgpu-has-no-licence
      - alert: GPUEvacuationStopped
        expr: max(deviceplugin_evacuation_stopped) == 1 or max(time() - deviceplugin_evacuation_last_round_seconds) > 900
        labels: {severity: critical}
        annotations:
          summary: "VMs are no longer moved off failed GPUs"
          description: >-
            The evacuator has stopped because GPUs failed on many nodes at once, or it cannot finish a round.
          runbook: docs/runbooks.md#evacuation-has-stopped
      - alert: GPUResourceNotRegistered
        expr: min by (node, resource) (deviceplugin_resource_registered) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The kubelet on {{ $labels.node }} is not being told about {{ $labels.resource }}"
          description: >-
            No VM can get {{ $labels.resource }} on {{ $labels.node }}, because it is not registered with the kubelet.
          runbook: docs/runbooks.md#the-plugin-needs-attention
      - alert: GPUPluginConfigInvalid
        expr: min by (node) (deviceplugin_config_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The GPU plugin on {{ $labels.node }} is running on its last good configuration"
          description: >-
            The configuration file on {{ $labels.node }} is bad or missing. Running VMs are not affected.
          runbook: docs/runbooks.md#the-plugin-needs-attention
      - alert: GPUCoverageReduced
        expr: max by (node, source) (deviceplugin_source_state{state="reduced", source!~"kernel-log|config"})
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The GPU plugin on {{ $labels.node }} cannot fully use {{ $labels.source }}"
          description: >-
            Faults on {{ $labels.node }} may go unseen, because {{ $labels.source }} does not fully work. Running VMs are not affected.
          runbook: docs/runbooks.md#the-plugin-needs-attention
      - alert: GPUPluginDown
        expr: max by (node) (up{job="kubevirt-gpu-plugin"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The GPU plugin on {{ $labels.node }} does not answer"
          description: >-
            Prometheus cannot scrape the plugin on {{ $labels.node }}. Running VMs keep their GPUs, but new ones may get none.
          runbook: docs/runbooks.md#the-plugin-needs-attention
