"""Serves cards over Dynamic Resource Allocation. It is imported only where the configuration asks for that."""
