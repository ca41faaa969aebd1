"""The one way in which a device is given out and taken back, for Allocate and for DRA alike."""
