import pytest

from tests.cluster.kube import NAMESPACE, PLUGIN, attempt, kubectl


@pytest.fixture(autouse=True)
def tidy():
    yield
    print(attempt("logs", "-n", NAMESPACE, f"ds/{PLUGIN}", "--tail=40").stdout)
    print(kubectl("get", "pods", "-A"))
    kubectl("delete", "pods", "--all")
