"""Stubs that hack/gen-stubs generates from proto/."""
