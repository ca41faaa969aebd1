"""Finds libnvidia-ml without loading it, so that a node without it starts no helper."""

import os
import re
from pathlib import Path

NAME = "libnvidia-ml.so.1"
OPERATOR_DRIVER_ROOT = "run/nvidia/driver"
_TRIPLET = f"{os.uname().machine}-linux-gnu"
_DIRECTORIES = ("usr/lib64", f"usr/lib/{_TRIPLET}", "lib64", f"lib/{_TRIPLET}", "usr/lib")
_IN_LINKER_CACHE = re.compile(rb"\0/([^\0]+/" + re.escape(NAME.encode()) + rb")(?=\0)")
_MAX_LINKS = 16


def find_library(root: Path, driver_root: Path) -> Path | None:
    """The driver root comes first: its library matches the driver that it loaded."""
    candidates = [(base, f"{directory}/{NAME}") for base in (driver_root, root) for directory in _DIRECTORIES]
    search_path = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    candidates += [(Path("/"), f"{directory}/{NAME}") for directory in search_path if directory.startswith("/")]
    try:
        cached = _IN_LINKER_CACHE.findall((root / "etc/ld.so.cache").read_bytes())
    except OSError:
        cached = []
    candidates += [(root, os.fsdecode(path)) for path in cached]
    return next(filter(None, (_resolve(base, path) for base, path in candidates)), None)


def _resolve(base: Path, relative: str) -> Path | None:
    """Follows links as if `base` were /, because Debian's alternatives are absolute."""
    path = base / relative.lstrip("/")
    for _ in range(_MAX_LINKS):
        try:
            target = os.readlink(path)
        except OSError:
            return path if os.path.isfile(path) else None
        path = base / target.lstrip("/") if target.startswith("/") else path.parent / target
    return None
