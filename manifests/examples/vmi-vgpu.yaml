apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: vgpu
spec:
  domain:
    memory: {guest: 8Gi}
    devices:
      gpus:
        - name: gpu0
          deviceName: nvidia.com/GRID_T4-2Q
      disks:
        - {name: root, disk: {bus: virtio}}
  volumes:
    - {name: root, persistentVolumeClaim: {claimName: vgpu-root}}
