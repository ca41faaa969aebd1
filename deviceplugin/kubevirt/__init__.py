"""KubeVirt's `permittedHostDevices`: what the nodes need there, and what is wrong with an existing list."""
