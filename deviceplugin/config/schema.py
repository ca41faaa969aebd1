"""The configuration file's keys. The JSON Schema and the checks are both derived from these types."""

from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from deviceplugin import reasons
from deviceplugin.config.values import (
    AddressPattern,
    Duration,
    Glob,
    PciClass,
    PciId,
    Period,
    ResourceName,
    plain,
)
from deviceplugin.reasons import Severity

RepairMode = Literal["off", "dry-run", "on"]
NvmlMode = Literal["on", "poll-only", "off"]
CONFIGURABLE_REASONS = tuple(code for code in reasons.REASONS if reasons.configurable(code))


class ConfigError(Exception):
    pass


class _Section(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class Selector(_Section, frozen=True):
    """A device must fit every key that is given, and any one of that key's values."""

    pci_id: tuple[PciId, ...] = ()
    address: tuple[AddressPattern, ...] = ()
    pci_class: tuple[PciClass, ...] = field(default=(), name="class")
    vgpu_type: tuple[Glob, ...] = ()
    node: tuple[Glob, ...] = ()


class Pool(_Section, frozen=True):
    """A resource of your own naming. The first pool that matches takes the device."""

    name: ResourceName
    match: Selector


class Severities(_Section, frozen=True):
    """What a reason or an Xid does to a device."""

    reasons: dict[str, Severity] = {}
    xids: dict[int, Severity] = {}


class Timings(_Section, frozen=True):
    interval: Period = Period(2)
    forget_after: Duration = Duration(300)
    nvml_poll: Period = Period(30)
    nvml_deadline: Period = Period(20)
    warning_lasts: Duration = Duration(3600)
    failed_start_lasts: Duration = Duration(300)
    hold_down: Duration = Duration(30)
    hold_down_max: Duration = Duration(1800)
    repair_backoff: Duration = Duration(10)
    repair_deadline: Period = Period(60)
    kubelet_warm_up: Duration = Duration(20)


class Config(_Section, frozen=True):
    """Configuration of the KubeVirt GPU device plugin. Every key is optional."""

    version: Literal[1] = 1
    pools: tuple[Pool, ...] = ()
    aliases: Annotated[dict[ResourceName, ResourceName], Meta(description="Default name to new name.")] = {}
    exclude: tuple[Selector, ...] = ()
    severity: Severities = field(default_factory=Severities)
    timings: Timings = field(default_factory=Timings)
    repair: RepairMode = "off"
    nvml: NvmlMode = "on"
    vfio_nodes: Literal["group", "cdev", "both"] = "both"
    vgpu_placement: Literal["pack", "spread"] = "pack"
    vgpu_type_names: Annotated[
        dict[PciId, dict[int, str]], Meta(description="Names of SR-IOV vGPU types, by PCI ID and type ID.")
    ] = {}


def json_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(Config, schema_hook=attrgetter("SCHEMA"))
    definitions = msgspec.to_builtins(schema["$defs"], enc_hook=plain)
    definitions["Severities"]["properties"]["reasons"]["propertyNames"] = {"enum": list(CONFIGURABLE_REASONS)}
    definitions["Selector"]["minProperties"] = 1
    for name, values in definitions["Selector"]["properties"].items():
        definitions["Selector"]["properties"][name] = {"anyOf": [values["items"], values]}
    config = definitions.pop("Config")
    # An editor's YAML 1.1 parser reads a bare `on` or `off` as a boolean.
    for switch in ("repair", "nvml"):
        config["properties"][switch]["enum"] += [True, False]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **config, "$defs": definitions}
