"""DRA's calls to the API server. They block, so they are made from threads."""

from collections.abc import Iterator
from typing import Any

from lightkube.generic_resource import create_global_resource, create_namespaced_resource

from deviceplugin.dra.slices import Slice, Writes
from deviceplugin.report.kube_connection import connect, patch_node_status

_Slice = create_global_resource("resource.k8s.io", "v1", "ResourceSlice", "resourceslices")
_Claim = create_namespaced_resource("resource.k8s.io", "v1", "ResourceClaim", "resourceclaims")
_WATCH_LASTS = 600


class DraApi:
    """For one driver on one node."""

    def __init__(self, driver: str, node: str) -> None:
        self._node = node
        self._own: dict[str, Any] = {"spec.nodeName": node, "spec.driver": driver}
        self._client = connect()

    def node(self) -> tuple[str, str]:
        """Its UID and container runtime."""
        reply = patch_node_status(self._client, self._node, {}, dry_run=True)
        return reply["metadata"]["uid"], reply.get("status", {}).get("nodeInfo", {}).get("containerRuntimeVersion", "")

    def claim(self, namespace: str, name: str) -> dict[str, Any]:
        return dict(self._client.get(_Claim, name, namespace=namespace))

    def slices(self) -> list[Slice]:
        return [dict(one) for one in self._client.list(_Slice, fields=self._own)]

    def write(self, writes: Writes) -> None:
        for one in writes.put:
            send = self._client.replace if "resourceVersion" in one["metadata"] else self._client.create
            send(_Slice.from_dict(one))
        for name in writes.delete:
            self._client.delete(_Slice, name)

    def changes(self) -> Iterator[object]:
        """Of our slices, by anyone, for ever."""
        with connect(streaming=True) as client:
            yield from client.watch(_Slice, fields=self._own, server_timeout=_WATCH_LASTS)
