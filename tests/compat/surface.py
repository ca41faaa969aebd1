"""Prints what griffe cannot see of the `deviceplugin` on the path: commands, flags, and the order of fields."""

import importlib
import json
import pkgutil
import tomllib
from pathlib import Path

import click

import deviceplugin
from deviceplugin import cli


def flags(command, path):
    yield path
    for position, one in enumerate(command.params):
        variables = [one.envvar] if isinstance(one.envvar, str) else one.envvar or []
        for spelling in (*one.opts, *one.secondary_opts) if isinstance(one, click.Option) else [f"argument {position}"]:
            yield f"{path} {spelling}"
            yield f"{path} {spelling} is {'required' if one.required else 'optional'}"
            yield from (f"{path} {spelling} from ${variable}" for variable in variables)
            yield from (f"{path} {spelling} = {choice}" for choice in getattr(one.type, "choices", ()))
            if isinstance(one.default, str | int):
                yield f"{path} {spelling} defaults to {one.default}"
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from flags(command.get_command(None, name), f"{path} {name}")


def fields():
    """Structs and named tuples take their fields as positional arguments."""
    for module in pkgutil.walk_packages(deviceplugin.__path__, "deviceplugin."):
        members = {} if module.name.endswith("__main__") else vars(importlib.import_module(module.name))
        for name, value in members.items():
            if isinstance(value, type) and value.__module__.startswith("deviceplugin") and name[0] != "_":
                names = getattr(value, "__struct_fields__", None) or getattr(value, "_fields", ())
                defaults = getattr(value, "__struct_defaults__", None) or getattr(value, "_field_defaults", ())
                if names:
                    facts = [f"field {place} is {field}" for place, field in enumerate(names)]
                    required = len(names) - len(defaults)
                    facts += [f"takes {count} arguments" for count in range(required, len(names) + 1)]
                    yield from ((f"{module.name}.{name} {fact}", value.__module__ == module.name) for fact in facts)


if __name__ == "__main__":
    project = tomllib.loads((Path(deviceplugin.__file__).parent.parent / "pyproject.toml").read_text())["project"]
    facts = [*project["scripts"], *flags(cli._deviceplugin, "deviceplugin")]
    found = dict(fields())
    # A class that has moved still works under the name that it is imported by.
    print(json.dumps({"promised": facts + [fact for fact in found if found[fact]], "working": [*facts, *found]}))
