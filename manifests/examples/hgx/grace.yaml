apiVersion: kubevirt.io/v1
kind: KubeVirt
metadata:
  name: kubevirt
  namespace: kubevirt
spec:
  configuration:
    developerConfiguration:
      featureGates: [GraceIOVirtualization, IOMMUFD, PCINUMAAwareTopology]
    permittedHostDevices:
      pciHostDevices:
        - pciVendorSelector: "10DE:2941"
          resourceName: nvidia.com/GB100_HGX_GB200
          externalResourceProvider: true
---
apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: grace
spec:
  architecture: arm64
  domain:
    machine: {type: virt}
    cpu: {cores: 32, dedicatedCpuPlacement: true}
    memory: {guest: 128Gi}
    devices:
      gpus:
        - {name: gpu0, deviceName: nvidia.com/GB100_HGX_GB200}
        - {name: gpu1, deviceName: nvidia.com/GB100_HGX_GB200}
      disks:
        - {name: root, disk: {bus: virtio}}
  volumes:
    - {name: root, persistentVolumeClaim: {claimName: grace-root}}
