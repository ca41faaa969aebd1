"""Gets VMs off failed and cordoned GPUs: by command with the user's rights, or unattended in a Deployment."""
