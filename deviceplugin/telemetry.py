"""What the daemon counts. This base counts nothing, so a daemon without HTTP imports no metrics."""

from collections.abc import Container, Iterable


class Telemetry:
    """The metrics override it."""

    def registered(self, resource: str) -> None: ...

    def served(self, method: str, seconds: float) -> None: ...

    def scanned(self, full: bool, seconds: float) -> None: ...

    def turned(self, changes: Iterable[tuple[str, bool]], listed: Container[str]) -> None:
        """Each device whose health has changed, with what to."""

    def repaired(self, outcome: str) -> None: ...

    def stepped(self, writer: str, step: str, outcome: str) -> None: ...
