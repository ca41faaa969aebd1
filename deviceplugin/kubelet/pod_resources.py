"""Asks the kubelet which pods hold devices now."""

import time
from pathlib import Path

import grpc

from deviceplugin import files
from deviceplugin.kubelet.api import podresources_pb2 as api
from deviceplugin.kubelet.api import podresources_pb2_grpc as rpc
from deviceplugin.kubelet.claims import Claims, Dynamic, Running
from deviceplugin.kubelet.endpoint import PRIVATE_CHANNEL

_TIMEOUT = 5.0
_MAX_ANSWER = 16 << 20


class PodResources:
    """Tells the claims each answer, and whether it can be trusted to be whole."""

    def __init__(self, socket: Path, own_pod: str | None, claims: Claims) -> None:
        self._socket = socket
        self._own_pod = own_pod
        self._claims = claims
        self._channel: grpc.aio.Channel | None = None
        self._connected_to: files.Stamp | None = None
        self._first_seen = 0.0
        self.problem: str | None = None
        self.throttled = False

    @property
    def answers(self) -> bool:
        return self._channel is not None

    async def poll(self, warm_up: float) -> bool:
        """Returns whether the claims changed."""
        asked, known = time.monotonic(), self._claims.entries()
        socket = files.stamp(self._socket)
        if socket != self._connected_to:
            await self._disconnect()
            self._connected_to, self._first_seen = socket, asked
        if socket is None:
            self.problem = f"no pod-resources socket at {self._socket}"
            return self._claims.take_answer(None, False, asked, known)
        try:
            pods = (await self._list()).pod_resources
        except grpc.aio.AioRpcError as error:
            # The kubelet's rate limit is shared with every other client on the node.
            self.throttled = error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
            self.problem = f"pod-resources does not answer ({error.code().name})"
            await self._disconnect()
            return self._claims.take_answer(None, False, asked, known)
        # A kubelet that has just started, or cannot reach the API server, lists too few pods.
        # The socket's own age would depend on the wall clock, which NTP steps at just such a time.
        age = asked - self._first_seen
        lists_us = self._own_pod is None or any(pod.name == self._own_pod for pod in pods)
        whole = age >= warm_up and lists_us
        self.throttled = False
        self.problem = None if whole else "pod-resources may not list every pod yet"
        listed = {
            (devices.resource_name, device_id): (pod.namespace, pod.name)
            for pod in pods
            for container in pod.containers
            for devices in container.devices
            for device_id in devices.device_ids
        }
        dynamic = [
            Dynamic(
                one.driver_name, one.device_name, (claim.claim_namespace, claim.claim_name), (pod.namespace, pod.name)
            )
            for pod in pods
            for container in pod.containers
            for claim in container.dynamic_resources
            for one in claim.claim_resources
        ]
        earlier, claims = self._claims.dynamic, self._claims
        claims.dynamic = dynamic if whole else list(dict.fromkeys((*earlier, *dynamic)))
        claims.running = Running(asked, frozenset((pod.namespace, pod.name) for pod in pods)) if whole else None
        return claims.take_answer(listed, whole, asked, known) or claims.dynamic != list(earlier)

    async def _list(self) -> api.ListPodResourcesResponse:
        if self._channel is None:
            options = [*PRIVATE_CHANNEL, ("grpc.max_receive_message_length", _MAX_ANSWER)]
            self._channel = grpc.aio.insecure_channel(f"unix:{self._socket}", options)
        stub = rpc.PodResourcesListerStub(self._channel)
        return await stub.List(api.ListPodResourcesRequest(), timeout=_TIMEOUT)

    async def _disconnect(self) -> None:
        if self._channel:
            await self._channel.close()
            self._channel = None
