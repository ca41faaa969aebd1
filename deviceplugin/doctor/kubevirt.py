"""KubeVirt's `permittedHostDevices`: what this node needs in it, and what is wrong with an existing one."""

from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from deviceplugin.doctor.result import Result, problem
from deviceplugin.model import Kind
from deviceplugin.report.status import Status
from deviceplugin.text import nearest

_PCI, _MDEV = "pciHostDevices", "mediatedDevices"
_SELECTOR_KEYS = ("pciVendorSelector", "pciDeviceSelector", "mdevNameSelector")
_GENERATE = "deviceplugin kubevirt-config"
_ALIKE = 0.9


class NotKubeVirtConfig(Exception):
    pass


class _Entry(NamedTuple):
    section: str
    resource: str
    selector: str
    external: bool = True


def _needed(status: Status) -> list[_Entry]:
    entries = set()
    for resource in status.resources:
        for device in resource.devices:
            # A kept name is needed for its VM to restart, and today's name for after its release.
            for name in {resource.name, device.todays_resource or resource.name} if device.pci_id else ():
                if device.kind is Kind.MDEV:
                    entries.add(_Entry(_MDEV, name, device.vgpu_type or ""))
                else:
                    entries.add(_Entry(_PCI, name, f"10DE:{device.pci_id.upper()}"))
    return sorted(entries)


def patch(status: Status, hyperconverged: bool) -> dict[str, Any]:
    """A merge patch for the CR."""
    keys = {_PCI: "pciDeviceSelector" if hyperconverged else "pciVendorSelector", _MDEV: "mdevNameSelector"}
    permitted: dict[str, list[dict[str, object]]] = {}
    for entry in _needed(status):
        permitted.setdefault(entry.section, []).append(
            {
                keys[entry.section]: entry.selector,
                "resourceName": entry.resource,
                "externalResourceProvider": True,
            }
        )
    body = {"permittedHostDevices": permitted}
    return {"spec": body if hyperconverged else {"configuration": body}}


def repeated_selectors(status: Status) -> list[str]:
    return [selector for selector, uses in Counter(entry.selector for entry in _needed(status)).items() if uses > 1]


def _values(tree: object, key: str) -> Iterator[Any]:
    """Everything under this key at any depth, so that a CR, a List or a fragment will do."""
    if isinstance(tree, list):
        for item in tree:
            yield from _values(item, key)
    elif isinstance(tree, dict):
        for name, value in tree.items():
            if name == key:
                yield value
            elif name not in ("metadata", "status"):
                yield from _values(value, key)


def _listed(tree: object, *keys: str) -> list[Any]:
    return [item for key in keys for value in _values(tree, key) if isinstance(value, list) for item in value]


def _is_true(value: object) -> bool:
    return str(value).strip().lower() in ("true", "yes", "on")


def _as_matched(selector: object) -> str:
    return str(selector).strip().replace(" ", "_")


def _entries(documents: object) -> list[_Entry]:
    known = ("permittedHostDevices", _PCI, _MDEV)
    is_cr = any(kind in ("KubeVirt", "HyperConverged") for kind in _values(documents, "kind"))
    if not is_cr and not any(True for key in known for _ in _values(documents, key)):
        raise NotKubeVirtConfig("it has no permittedHostDevices, and is no KubeVirt or HyperConverged CR")
    return [
        _Entry(
            section,
            str(item.get("resourceName") or ""),
            next((str(item[key]) for key in _SELECTOR_KEYS if item.get(key)), ""),
            _is_true(item.get("externalResourceProvider")),
        )
        for section in (_PCI, _MDEV)
        for item in _listed(documents, section)
        if isinstance(item, dict) and not _is_true(item.get("disabled"))
    ]


def check(status: Status, documents: object) -> list[Result]:
    entries = _entries(documents)
    results = [*_check_names(_needed(status), entries), *_check_mdev_types(status, entries, documents)]
    return results or [Result("permitted-host-devices", "ok")]


def _check_names(needed: list[_Entry], entries: list[_Entry]) -> Iterator[Result]:
    sections = {entry.resource: entry.section for entry in needed}
    missing = sections.keys() - {entry.resource for entry in entries}
    explained = set()
    for entry in entries:
        selector = _as_matched(entry.selector).lower()
        same_device = {one.resource for one in needed if _as_matched(one.selector).lower() == selector}
        if entry.resource in sections and sections[entry.resource] != entry.section:
            evidence = f"{entry.resource} is under {entry.section}, but belongs under {sections[entry.resource]}"
            yield problem("wrong-list", evidence, _GENERATE)
        # The CR is for the whole cluster, so a name that is not served here may be right elsewhere.
        if entry.resource not in sections:
            right = nearest(entry.resource, same_device & missing or missing)
            alike = right and SequenceMatcher(None, entry.resource.lower(), right.lower()).ratio() >= _ALIKE
            if right in same_device or alike:
                explained.add(right)
                evidence = f"{entry.resource!r} is not served on this node; the nearest name is {right}"
                yield problem("wrong-name", evidence, _GENERATE, f"Set resourceName: {right}")
        if not entry.external and (entry.resource in sections or same_device):
            evidence = f"{entry.resource} lacks externalResourceProvider: true, so KubeVirt serves it too"
            yield problem("not-external", evidence, _GENERATE)
    for name in sorted(missing - explained):
        yield problem("not-permitted", f"{name} is not listed, so KubeVirt refuses VMs that ask for it", _GENERATE)


def _check_mdev_types(status: Status, entries: list[_Entry], documents: object) -> Iterator[Result]:
    managed = list(_values(documents, "mediatedDevicesConfiguration"))
    turned_off = any(isinstance(one, dict) and not _is_true(one.get("enabled", "true")) for one in managed)
    gate = "DisableMDEVConfiguration" in _listed(documents, "featureGates")
    if turned_off or gate or any(map(_is_true, _values(documents, "disableMDevConfiguration"))):
        return
    kept = {_as_matched(entry.selector) for entry in entries if entry.section == _MDEV and entry.external}
    kept |= set(map(_as_matched, _listed(managed, "mediatedDeviceTypes", "mediatedDevicesTypes")))
    for mdev_type in status.mdev_types:
        if not kept & {mdev_type.id, _as_matched(mdev_type.name)}:
            evidence = f"KubeVirt would delete this node's mdevs of type {mdev_type.name} ({mdev_type.id})"
            advice = "List the type as external, or set mediatedDevicesConfiguration.enabled: false."
            yield problem("mdev-deleted", evidence, _GENERATE, advice)
