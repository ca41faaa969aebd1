"""Explains why a node offers no GPUs, or why its VMs will not start."""
