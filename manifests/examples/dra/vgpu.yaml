# One vGPU of a type, be it an mdev or on a VF.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: t4-2q
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: vgpu.kubevirt-gpu.internal
            selectors:
              - cel:
                  expression: device.attributes["kubevirt-gpu.internal"].resource == "GRID_T4-2Q"
---
apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: vgpu
spec:
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: t4-2q}
  domain:
    memory: {guest: 8Gi}
    devices:
      gpus:
        - {name: gpu0, claimName: gpus, requestName: gpu}
      disks:
        - {name: root, disk: {bus: virtio}}
  volumes:
    - {name: root, persistentVolumeClaim: {claimName: vgpu-root}}
