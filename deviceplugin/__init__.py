"""A Kubernetes device plugin that gives NVIDIA GPUs to KubeVirt VMs."""

__version__ = "0.2.0"
