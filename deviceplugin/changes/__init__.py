"""Changes to the host.

Provisioning and repair are policies that say which steps a card needs, and one runner takes them. The package is
imported only where the configuration asks for either.
"""
