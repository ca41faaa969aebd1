apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kubevirt-gpu-plugin
  namespace: kubevirt-gpu-plugin
spec:
  template:
    spec:
      nodeSelector: {kubevirt-gpu-plugin/simulated: "true"}
      containers:
        - name: plugin
          env:
            - {name: DEVICEPLUGIN_ROOT, value: /sim}
            - {name: DEVICEPLUGIN_KERNEL_LOG, value: /sim/kmsg}
            - {name: DEVICEPLUGIN_PCI_IDS, value: /usr/pci.ids}
          volumeMounts:
            - {name: sim, mountPath: /sim, readOnly: true}
      volumes:
        - {name: sim, hostPath: {path: /var/lib/gpu-simulator, type: DirectoryOrCreate}}
