"""The releases, by commit. The interface is promised from the last, and stored files from each."""

LAST, LAST_VERSION = "2d3cbef", "0.1.0"
ALL = ("da38af7", LAST)
