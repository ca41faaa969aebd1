"""From a snapshot of the host to devices and their resource names."""
