"""The kubelet's checkpoint. An entry outlives its pod, so it only says that a device may be held."""

import base64
from typing import NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from deviceplugin.kubelet.api import deviceplugin_pb2 as api

FILE_NAME = "kubelet_internal_checkpoint"


class CheckpointError(Exception):
    pass


class Entry(NamedTuple):
    pod_uid: str
    container: str
    resource: str
    device_id: str
    variables: tuple[tuple[str, str], ...] | None  # what the plugin answered, if that is known

    @property
    def key(self) -> str:
        return f"{self.pod_uid} {self.container} {self.resource} {self.device_id}"


class _PodDevices(msgspec.Struct):
    PodUID: str
    ResourceName: str
    ContainerName: str = ""
    DeviceIDs: dict[str, list[str] | None] | list[str] | None = None  # a plain list before 1.20
    AllocResp: str | None = None


class _Data(msgspec.Struct):
    PodDeviceEntries: list[_PodDevices] | None = None


class _Checkpoint(msgspec.Struct):
    Data: _Data


def parse(content: bytes) -> list[Entry]:
    try:
        containers = msgspec.json.decode(content, type=_Checkpoint).Data.PodDeviceEntries or []
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CheckpointError(str(error)) from error
    entries = []
    for held in containers:
        per_node = held.DeviceIDs.values() if isinstance(held.DeviceIDs, dict) else [held.DeviceIDs]
        variables = _variables(held.AllocResp)
        for device_id in sorted({device_id for ids in per_node for device_id in ids or ()}):
            entries.append(Entry(held.PodUID, held.ContainerName, held.ResourceName, device_id, variables))
    return sorted(entries, key=lambda entry: entry.key)


def _variables(encoded: str | None) -> tuple[tuple[str, str], ...] | None:
    if not encoded:
        return None
    try:
        return tuple(sorted(api.ContainerAllocateResponse.FromString(base64.b64decode(encoded)).envs.items()))
    except (ValueError, DecodeError):
        return None
