# Two GPUs under one PCIe root, which may share an IOMMU group. KubeVirt takes one device from each request.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-gpus
spec:
  spec:
    devices:
      requests:
        - {name: first, exactly: {deviceClassName: whole-group.kubevirt-gpu.internal}}
        - {name: second, exactly: {deviceClassName: whole-group.kubevirt-gpu.internal}}
      constraints:
        - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: two-gpus
spec:
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: two-gpus}
  domain:
    memory: {guest: 8Gi}
    devices:
      gpus:
        - {name: gpu0, claimName: gpus, requestName: first}
        - {name: gpu1, claimName: gpus, requestName: second}
      disks:
        - {name: root, disk: {bus: virtio}}
  volumes:
    - {name: root, persistentVolumeClaim: {claimName: two-gpus-root}}
