# yaml-language-server: $schema=../../docs/config.schema.json
pools:
  - name: nvidia.com/h100-numa0
    match:
      pciId: 10de:2330
      address: ["0000:11:00.0", "0000:12:00.0", "4?:*"]
  # A T4 makes mdevs and an L40S makes SR-IOV vGPUs, so they need a pool each.
  - name: nvidia.com/desktop-t4-2g
    match:
      vgpuType: [GRID T4-2Q, GRID T4-2B]
  - name: nvidia.com/desktop-l40s-2g
    match:
      vgpuType: NVIDIA L40S-2Q
      nodeLabels: {example.com/purpose: desktops}
aliases:
  nvidia.com/TU104GL_TESLA_T4: nvidia.com/t4
exclude:
  - class: [usb, ucsi]
  - address: "0000:31:00"
    node: worker-1
severity:
  reasons:
    remap-pending: unhealthy
  xids:
    109: unhealthy
timings:
  forgetAfter: 10m
repair: dry-run
vgpuPlacement: spread
