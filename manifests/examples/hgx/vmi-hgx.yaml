apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: hgx
spec:
  domain:
    cpu: {cores: 96}
    memory: {guest: 1024Gi}
    firmware:
      bootloader:
        efi: {secureBoot: false}  # for the GPUs' large BARs
    devices:
      gpus:
        - {name: gpu0, deviceName: nvidia.com/GH100_H100_SXM5_80GB}
        - {name: gpu1, deviceName: nvidia.com/GH100_H100_SXM5_80GB}
        - {name: gpu2, deviceName: nvidia.com/GH100_H100_SXM5_80GB}
        - {name: gpu3, deviceName: nvidia.com/GH100_H100_SXM5_80GB}
        - {name: gpu4, deviceName: nvidia.com/GH100_H100_SXM5_80GB}
        - {name: gpu5, deviceName: nvidia.com/GH100_H100_SXM5_80GB}
        - {name: gpu6, deviceName: nvidia.com/GH100_H100_SXM5_80GB}
        - {name: gpu7, deviceName: nvidia.com/GH100_H100_SXM5_80GB}
      hostDevices:
        - {name: switch0, deviceName: nvidia.com/GH100_H100_NVSWITCH}
        - {name: switch1, deviceName: nvidia.com/GH100_H100_NVSWITCH}
        - {name: switch2, deviceName: nvidia.com/GH100_H100_NVSWITCH}
        - {name: switch3, deviceName: nvidia.com/GH100_H100_NVSWITCH}
      disks:
        - {name: root, disk: {bus: virtio}}
  volumes:
    - {name: root, persistentVolumeClaim: {claimName: hgx-root}}
