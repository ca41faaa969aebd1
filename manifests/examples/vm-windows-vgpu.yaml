apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: windows-vgpu
spec:
  runStrategy: Always
  template:
    spec:
      domain:
        cpu: {cores: 4}
        memory: {guest: 16Gi}
        firmware:
          bootloader:
            efi: {secureBoot: true}
        features:
          smm: {enabled: true}
          hyperv:
            relaxed: {}
            vapic: {}
            spinlocks: {spinlocks: 8191}
        devices:
          gpus:
            - name: gpu0
              deviceName: nvidia.com/GRID_T4-2Q
              virtualGPUOptions:
                display:
                  enabled: true
                  ramFB: {enabled: true}  # shows the boot, until the guest's driver takes over
          tpm: {}
          inputs:
            - {name: tablet, type: tablet, bus: usb}
          disks:
            - {name: root, disk: {bus: sata}}
      volumes:
        - {name: root, persistentVolumeClaim: {claimName: windows-vgpu-root}}
