"""Where KubeVirt's objects are, and how they refer to one another."""

import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple

VMI_UID, VMI_NAME = "kubevirt.io/created-by", "kubevirt.io/domain"  # a launcher pod's label and annotation


def at(tree: object, *path: str) -> Any:
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def condition_of(found: Mapping[str, Any], kind: str) -> Mapping[str, str]:
    """Empty if it has none."""
    return next((own for own in at(found, "status", "conditions") or () if own.get("type") == kind), {})


def path_of(group: str, namespace: str, plural: str, name: str = "") -> str:
    """The names may be a node's word, or a user's, so they cannot lead anywhere else."""
    namespace, name = (urllib.parse.quote(part, safe="").replace("..", "%2E%2E") for part in (namespace, name))
    return f"/{f'apis/{group}' if group else 'api'}/v1/namespaces/{namespace}/{plural}/{name}".rstrip("/")


class Vm(NamedTuple):
    """A VirtualMachine and its instance have one name."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def path(self) -> str:
        return path_of("kubevirt.io", self.namespace, "virtualmachines", self.name)

    @property
    def instance_path(self) -> str:
        return path_of("kubevirt.io", self.namespace, "virtualmachineinstances", self.name)

    @property
    def restart_path(self) -> str:
        return path_of("subresources.kubevirt.io", self.namespace, "virtualmachines", self.name) + "/restart"
