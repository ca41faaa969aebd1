"""An API server with nodes, the plugin's pods and a CR, whose pod proxy leads to real daemons or to canned answers."""

import contextlib
import json
import re
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAMESPACE = "kubevirt-gpu-plugin"
SERVER_PATH = "/k8s/clusters/c-m-1234"  # as behind Rancher
HANGS = object()
RELEASED = {"/status": (404, "try /healthz, /readyz, /metrics\n")}  # what release 0.1.0 answers


def _refusal(code, message):
    return code, json.dumps({"kind": "Status", "code": code, "message": message})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        path, _, query = self.path.partition("?")
        self.server.asked.append((path.removeprefix(SERVER_PATH), dict(self.headers)))
        code, text = (
            self.server.answer(path.removeprefix(SERVER_PATH), query)
            if path.startswith(SERVER_PATH) or self.server.at_the_root_too
            else (404, "")
        )
        with contextlib.suppress(OSError):
            self.send_response(code)
            self.send_header("Content-Length", str(len(body := text.encode())))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class FakeCluster(ThreadingHTTPServer):
    request_queue_size = 512
    at_the_root_too = False

    def __init__(self, kubeconfig):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.nodes, self.pods, self.backends, self.crs = [], [], {}, {}
        self.forbidden, self.asked, self._closing = set(), [], threading.Event()
        config = {
            "clusters": [{"name": "fake", "cluster": {"server": f"http://127.0.0.1:{self.server_port}{SERVER_PATH}"}}],
            "contexts": [{"name": "fake", "context": {"cluster": "fake"}}],
            "current-context": "fake",
        }
        kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self._closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that gave up

    def add_node(self, name, backend=None, labels=None):
        """A backend is a function from a route to a status and text, a dict of those, or HANGS."""
        conditions = [{"type": "GPUDevicesHealthy", "status": "True"}]
        self.nodes.append({"metadata": {"name": name, "labels": labels or {}}, "status": {"conditions": conditions}})
        if backend:
            self.add_pod(f"plugin-{name}", name, backend)

    def add_pod(self, name, node, backend, labels=None, volume="hostPath", ready="True"):
        self.backends[name] = backend
        spec = {
            "nodeName": node,
            "containers": [{"name": "plugin", "ports": [{"name": "http", "containerPort": 9449}]}],
            "volumes": [{"name": "device-plugins", volume: {}}],
        }
        metadata = {"name": name, "namespace": NAMESPACE, "labels": labels or {"app.kubernetes.io/name": NAMESPACE}}
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": ready}]}
        self.pods.append({"metadata": metadata, "spec": spec, "status": status})

    def answer(self, path, query):
        selector = dict(urllib.parse.parse_qsl(query)).get("labelSelector", "")
        if path in self.forbidden:
            return _refusal(403, f"{path} is forbidden")
        if proxied := re.fullmatch(rf"/api/v1/namespaces/{NAMESPACE}/pods/(.+):9449/proxy(/.*)", path):
            backend = self.backends[proxied[1]]
            if backend is HANGS:
                self._closing.wait()
                return _refusal(503, "error trying to reach service")
            return backend[proxied[2]] if isinstance(backend, dict) else backend(f"{proxied[2]}?{query}")
        lists = {"/api/v1/nodes": self.nodes, "/api/v1/pods": self.pods, **self.crs}
        lists[f"/api/v1/namespaces/{NAMESPACE}/pods"] = self.pods
        if path not in lists:
            return 404, "404 page not found\n"
        wanted = dict(term.split("=") for term in selector.split(",") if term).items()
        return 200, json.dumps({"items": [o for o in lists[path] if wanted <= o["metadata"].get("labels", {}).items()]})
