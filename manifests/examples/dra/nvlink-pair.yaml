# Two GPUs that are one NVLink partition; see docs/nvlink.md. KubeVirt takes one device from each request.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: nvlink-pair
spec:
  spec:
    devices:
      requests:
        - {name: first, exactly: {deviceClassName: whole-group.kubevirt-gpu.internal}}
        - {name: second, exactly: {deviceClassName: whole-group.kubevirt-gpu.internal}}
      constraints:
        - matchAttribute: kubevirt-gpu.internal/nvlinkPartitionOf2
---
apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: nvlink-pair
spec:
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: nvlink-pair}
  domain:
    memory: {guest: 8Gi}
    devices:
      gpus:
        - {name: gpu0, claimName: gpus, requestName: first}
        - {name: gpu1, claimName: gpus, requestName: second}
      disks:
        - {name: root, disk: {bus: virtio}}
  volumes:
    - {name: root, persistentVolumeClaim: {claimName: nvlink-pair-root}}
