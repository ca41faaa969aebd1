"""NVIDIA's Fabric Manager on the host, and what else tells of an HGX board."""
