"""What is wrong with a device: checks of the present, and faults that need memory."""
