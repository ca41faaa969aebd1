"""A fake node and a fake kubelet, for the demo, the tests and a laptop."""
