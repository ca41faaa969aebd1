"""Joins devices, findings and the kubelet's claims into what is offered."""
