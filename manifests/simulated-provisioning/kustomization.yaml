# The simulated deployment on a bare node, whose fake sysfs the plugin may write to. Declare `cards` in its ConfigMap.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../simulated, ../rollout]
configMapGenerator:
  - {name: gpu-simulator, namespace: kubevirt-gpu-plugin, behavior: merge, literals: [PRESET=bare]}
patches:
  - target: {kind: DaemonSet, name: gpu-simulator}
    patch: |-
      - {op: replace, path: /spec/template/spec/containers/0/command, value: [deviceplugin, sim, kernel]}
  - patch: |-
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: kubevirt-gpu-plugin, namespace: kubevirt-gpu-plugin}
      spec:
        template:
          spec:
            containers:
              - name: plugin
                volumeMounts: [{name: sim, mountPath: /sim, readOnly: false}]
