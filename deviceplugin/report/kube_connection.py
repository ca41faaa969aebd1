"""A connection to the API server with the pod's own token."""

import contextlib
import socket
import ssl
import threading
import urllib.request
from typing import Any

import httpx2
from lightkube import Client, KubeConfig
from lightkube.config.client_adapter import verify_cluster
from lightkube.generic_resource import create_global_resource

_DEADLINE = 10.0
_NO_REUSE = httpx2.Limits(max_keepalive_connections=0)  # so that each request has a connection to cut
# lightkube refuses a second class for a kind, so every user of the Node comes through here.
_Node = create_global_resource("", "v1", "Node", "nodes")


class _WithDeadline(httpx2.HTTPTransport):
    """httpx's timeouts are for each read, so a reply that drips would never end. This cuts the connection."""

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        connections: list[socket.socket] = []
        overdue = threading.Event()

        def note(event: str, facts: dict[str, Any]) -> None:
            if event.endswith(".connect_tcp.complete"):  # a copy, because TLS takes the original over
                connections.append(facts["return_value"].get_extra_info("socket").dup())

        def cut() -> None:
            overdue.set()
            for connection in connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

        request.extensions["trace"] = note
        timer = threading.Timer(_DEADLINE, cut)
        timer.start()
        try:
            response = super().handle_request(request)
            response.read()
            return response
        finally:
            timer.cancel()
            for connection in connections:
                connection.close()
            if overdue.is_set():
                raise TimeoutError(f"no whole reply in {_DEADLINE:g} s")


def connect(streaming: bool = False) -> Client:
    """Unless it is for `streaming`, each request has a deadline."""
    config = KubeConfig.from_env().get()
    if config is None or config.user is None:
        raise LookupError("there is no service account token or kubeconfig")
    context = verify_cluster(config.cluster, config.user, config.abs_file)
    # From Python 3.13 this flag refuses a CA without a key usage, such as MicroK8s's, which Go's clients accept.
    # The chain and the server's name are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # httpx reads the proxy variables only for a transport of its own making.
    server, proxies = httpx2.URL(config.cluster.server), urllib.request.getproxies()
    proxy = None if urllib.request.proxy_bypass(server.host) else proxies.get(server.scheme, proxies.get("all"))
    proxy = proxy if proxy is None or "://" in proxy else f"http://{proxy}"
    transport = httpx2.HTTPTransport if streaming else _WithDeadline
    return Client(config, transport=transport(verify=context, proxy=proxy, limits=_NO_REUSE))


def patch_node_status(client: Client, node: str, patch: dict[str, object], dry_run: bool = False) -> dict[str, Any]:
    """Returns the whole Node. A right to read Nodes could not be confined to our own, but one to patch can."""
    return dict(client.patch(_Node.Status, node, patch, dry_run=dry_run))
