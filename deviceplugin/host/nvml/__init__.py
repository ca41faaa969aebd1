"""NVIDIA's management library, used only from child processes because it can hang or crash."""
