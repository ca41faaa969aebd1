"""The device-plugin adapter: from card records and the kubelet's claims to resource names, IDs and lists."""
