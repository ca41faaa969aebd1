"""The command-line settings and the optional configuration file."""
