# `deviceplugin kubevirt-config` prints these lists for a real node.
apiVersion: kubevirt.io/v1
kind: KubeVirt
metadata:
  name: kubevirt
  namespace: kubevirt
spec:
  configuration:
    developerConfiguration:
      featureGates: [HostDevices]  # for `hostDevices:`, such as a card's audio function
    permittedHostDevices:
      pciHostDevices:
        - pciVendorSelector: "10DE:1EB8"
          resourceName: nvidia.com/TU104GL_TESLA_T4
          externalResourceProvider: true
        # An SR-IOV vGPU is a PCI device.
        - pciVendorSelector: "10DE:26B9"
          resourceName: nvidia.com/NVIDIA_L40S-4Q
          externalResourceProvider: true
      mediatedDevices:
        # KubeVirt deletes every mdev whose type is not listed here.
        - mdevNameSelector: GRID T4-2Q
          resourceName: nvidia.com/GRID_T4-2Q
          externalResourceProvider: true
