"""The kubelet's protocols and files. Nothing here knows what a GPU is."""
