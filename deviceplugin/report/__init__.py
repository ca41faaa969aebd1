"""Ways for an operator to see the inventory: log, status, metrics and cluster events."""
