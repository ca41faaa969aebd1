"""What the child that calls Fabric Manager is asked, and what it answers."""

from msgspec import Struct

from deviceplugin.api.saved import Partition


class Order(Struct, frozen=True):
    """It is carried out in the order of its last three fields, and the partitions are listed afterwards."""

    root: str
    driver_root: str
    address: str
    restore: list[int] | None = None
    deactivate: list[int] = []
    activate: list[int] = []


class Answer(Struct):
    """Its maps are by module."""

    partitions: list[Partition] | None = None  # None if they could not be listed
    problem: str = ""
    is_not_ready: bool = False
    addresses: dict[int, str] = {}  # this and the next are as far as Fabric Manager says
    uuids: dict[int, str] = {}
    links: dict[int, tuple[int, int]] = {}  # of those that have fewer than they should: how many, and of how many
    in_firmware: dict[int, str] = {}
