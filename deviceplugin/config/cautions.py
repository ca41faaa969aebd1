"""Settings that are valid, and are unlikely to do what the operator wants."""

from deviceplugin.config.schema import Config


def cautions(config: Config) -> list[str]:
    if config.vfio_nodes == "cdev":
        return ["vfioNodes: cdev starts no KubeVirt VM, because libvirt needs /dev/vfio/vfio; use both or group"]
    return []
