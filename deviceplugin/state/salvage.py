"""Converts a JSON value record by record, so that one record which does not fit costs only itself."""

import contextlib
from collections.abc import Container
from typing import Any, get_args, get_origin

import msgspec


def salvage(value: object, kind: Any, sections: Container[type], lost: list[str], where: str = "") -> Any:
    """Leaves out the entries of lists and maps that do not fit, and adds their places to `lost`.

    Of the Structs, only `sections` are taken apart: half a record could mean something else than the whole.
    Raises msgspec.ValidationError if nothing of `value` fits.
    """

    def part(item: object, item_kind: Any, name: object) -> list[Any]:
        place = f"{where}.{name}".removeprefix(".")
        with contextlib.suppress(msgspec.ValidationError):
            return [salvage(item, item_kind, sections, lost, place)]
        lost.append(place)
        return []

    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError:
        origin = get_origin(kind)
        if kind in sections and isinstance(value, dict):
            fields = [field for field in msgspec.structs.fields(kind) if field.name in value]
            return kind(**{f.name: kept for f in fields for kept in part(value[f.name], f.type, f.name)})
        if origin in (list, set) and isinstance(value, list):
            return origin(kept for index, item in enumerate(value) for kept in part(item, get_args(kind)[0], index))
        if origin is dict and isinstance(value, dict):
            entries: dict[object, object] = {}
            for key, item in value.items():
                try:
                    entries |= msgspec.convert({key: item}, kind, str_keys=True)
                except msgspec.ValidationError:
                    lost.append(f"{where}.{key}")
            return entries
        raise
