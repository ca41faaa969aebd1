"""Asks another plugin on this node what it offers."""

from pathlib import Path

import grpc

from deviceplugin.kubelet.api import deviceplugin_pb2 as api
from deviceplugin.kubelet.api.deviceplugin_pb2_grpc import DevicePluginStub

_TIMEOUT = 2.0


def listed_ids(socket: Path) -> set[str] | None:
    try:
        with grpc.insecure_channel(f"unix:{socket}") as channel:
            first = next(DevicePluginStub(channel).ListAndWatch(api.Empty(), timeout=_TIMEOUT), None)
    except grpc.RpcError as error:
        return set() if error.code() is grpc.StatusCode.UNIMPLEMENTED else None
    return {device.ID for device in first.devices} if first else set()
