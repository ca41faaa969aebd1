# The default deployment over a fake node, for kind and the cluster lab. The simulator makes device
# nodes in the node's /dev, so it runs only on nodes labelled kubevirt-gpu-plugin/simulated=true.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../default, simulator.yaml]
patches:
  - path: plugin.yaml
configMapGenerator:
  # Any of `deviceplugin sim create --help`. After a change, the node reports the old preset's cards as missing.
  - {name: gpu-simulator, namespace: kubevirt-gpu-plugin, literals: [PRESET=mixed]}
