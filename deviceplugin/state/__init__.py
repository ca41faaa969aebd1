"""What the daemon remembers across restarts."""
