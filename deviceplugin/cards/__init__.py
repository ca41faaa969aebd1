"""A node's GPUs and NVSwitches as values. Nothing here knows a resource name or a protocol, and nothing does I/O."""
