"""Resource names and variables: NVIDIA's plugin's, except where the kubelet would refuse those."""

import functools
import hashlib
import re

from deviceplugin.config.values import DOMAIN

_MAX_NAME = 63


@functools.lru_cache(maxsize=1024)
def passthrough_name(pci_id: str, product: str | None) -> str:
    name = re.sub(r"[/.]|\s+", "_", (product or "").strip().upper(), flags=re.ASCII)
    name = re.sub(r"[^A-Za-z0-9_]", "", name)
    return _valid(name if name.strip("_") else pci_id)


@functools.lru_cache(maxsize=1024)
def vgpu_name(type_name: str) -> str:
    return _valid(re.sub(r"\s+", "_", type_name, flags=re.ASCII))


def with_suffix(resource: str, suffix: str) -> str:
    domain, _, name = resource.partition("/")
    return _valid(name + suffix, domain)


def variable(resource: str, mdev: bool) -> str:
    """Where KubeVirt looks for the resource's devices. Hyphens stay."""
    return ("MDEV_" if mdev else "") + "PCI_RESOURCE_" + resource.upper().replace("/", "_").replace(".", "_")


def _valid(name: str, domain: str = DOMAIN) -> str:
    valid = re.sub(r"[^-A-Za-z0-9_.]", "", name).strip("-_.")
    if not valid or len(valid) > _MAX_NAME:
        # The digest keeps two long names with one beginning apart.
        digest = hashlib.blake2s(name.encode(errors="replace")).hexdigest()[:8]
        valid = f"{valid[: _MAX_NAME - 9]}-{digest}".lstrip("-")
    return f"{domain}/{valid}"
