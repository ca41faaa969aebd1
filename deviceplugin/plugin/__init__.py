"""The device plugin: one endpoint for each resource, with its list, Allocate and placement."""
