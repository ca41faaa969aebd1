"""What a container gets, and which devices to prefer."""
