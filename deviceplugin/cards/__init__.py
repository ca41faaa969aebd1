"""A node's GPUs and NVSwitches as values, and the tracker that makes them from observations. Nothing here does I/O."""
