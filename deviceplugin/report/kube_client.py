"""The writes to the Kubernetes API. They block, so they are called from the reporter's thread."""

import time

from lightkube import ApiError
from lightkube.generic_resource import create_namespaced_resource

from deviceplugin.api.status import CONDITION_TYPE, timestamp
from deviceplugin.report.announcements import Condition, Event
from deviceplugin.report.kube_connection import connect, patch_node_status

_COMPONENT = "kubevirt-gpu-plugin"
_REPEATS_WITHIN = 600.0

# The generated models would cost 10 MiB for the sake of two small documents.
_Event = create_namespaced_resource("", "v1", "Event", "events")
_Pod = create_namespaced_resource("", "v1", "Pod", "pods")


class Rejected(Exception):
    """The API server will never take this event."""


class KubeClient:
    """Writes events and the Node's condition. It needs no right to read."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._client = connect()
        self._sent: dict[Event, tuple[str, int, float]] = {}

    def send_event(self, event: Event) -> None:
        now, uptime = time.time(), time.monotonic()
        self._sent = {key: sent for key, sent in self._sent.items() if uptime - sent[2] < _REPEATS_WITHIN}
        name, count, _ = self._sent.pop(event, (f"{_COMPONENT}.{time.time_ns():x}", 0, now))
        namespace = event.topic.namespace or "default"
        try:
            if count:
                repeat = {"count": count + 1, "lastTimestamp": timestamp(now)}
                self._client.patch(_Event, name, repeat, namespace=namespace)
            else:
                self._client.create(_Event.from_dict(self._new_event(event, name, namespace, now)))
        except ApiError as error:
            # A pod's namespace can be on its way out.
            if event.topic.pod and not count and error.status.code in (403, 404, 422):
                raise Rejected(str(error)) from error
            raise
        self._sent[event] = name, count + 1, uptime

    def _new_event(self, event: Event, name: str, namespace: str, now: float) -> dict[str, object]:
        topic = event.topic
        # For a Node the kubelet gives the name as the UID, and `kubectl describe` looks for that.
        target = {"kind": "Node", "name": self._node, "uid": self._node}
        if topic.pod:
            target = {"kind": "Pod", "name": topic.pod, "namespace": namespace, "uid": topic.pod_uid or ""}
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": name, "namespace": namespace},
            "involvedObject": {"apiVersion": "v1", **target},
            "type": event.type,
            "reason": event.reason,
            "message": event.message,
            "count": 1,
            "firstTimestamp": timestamp(now),
            "lastTimestamp": timestamp(now),
            "source": {"component": _COMPONENT, "host": self._node},
        }

    def set_condition(self, condition: Condition, since: float) -> dict[str, str] | None:
        """Returns the Node's labels."""
        entry = {
            "type": CONDITION_TYPE,
            "status": str(condition.healthy),
            "reason": condition.reason,
            "message": condition.message,
            "lastHeartbeatTime": timestamp(time.time()),
            "lastTransitionTime": timestamp(since),
        }
        return self._patch_node({"status": {"conditions": [entry]}})

    def labels(self) -> dict[str, str] | None:
        return self._patch_node({}, dry_run=True)

    def annotate_pod(self, namespace: str, name: str, annotations: dict[str, str]) -> None:
        """Through its status, a right that cannot change what the pod runs."""
        self._client.patch(_Pod.Status, name, {"metadata": {"annotations": annotations}}, namespace=namespace)

    def _patch_node(self, patch: dict[str, object], dry_run: bool = False) -> dict[str, str] | None:
        metadata = patch_node_status(self._client, self._node, patch, dry_run).get("metadata")
        return None if metadata is None else dict(metadata.get("labels") or {})
