apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: passthrough
spec:
  domain:
    memory: {guest: 8Gi}
    devices:
      gpus:
        - name: gpu0
          deviceName: nvidia.com/TU104GL_TESLA_T4
      disks:
        - {name: root, disk: {bus: virtio}}
  volumes:
    - {name: root, persistentVolumeClaim: {claimName: passthrough-root}}
