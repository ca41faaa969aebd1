"""The `creatable_vgpu_types` file of an SR-IOV vGPU function."""

import re

_ENTRY = re.compile(r"[ \t]*([0-9]{1,9})[ \t]*:[ \t]*(\S.*)")


def parse_creatable(text: str) -> dict[int, str]:
    """Names by type ID. The header may be missing, or be all there is."""
    matches = (_ENTRY.fullmatch(line.strip("\0").rstrip()) for line in text.split("\n"))
    return {int(match[1]): match[2] for match in matches if match}
