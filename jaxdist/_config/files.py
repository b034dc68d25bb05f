"""Reads a config file in TOML, JSON or YAML, with a limit on its size and on its nesting."""

import json
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

MAX_BYTES = 1_000_000
MAX_VALUES = 5_000
MAX_DEPTH = 16
_TOO_DEEP = f"The config is nested too deeply: it may have {MAX_DEPTH} levels."


def check_size(settings: Any) -> None:
    """Raises if the settings hold too many values or levels. A YAML alias counts each time that it is used."""
    pending, count = [(settings, 0)], 1
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping | list):
            children = list(value.values()) if isinstance(value, Mapping) else value
            count += len(children)
            if count > MAX_VALUES:
                raise ValueError(f"The config expands to more than {MAX_VALUES:,} values. Is it the right file?")
            if depth >= MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            pending += [(child, depth + 1) for child in children]


def read_settings(path: Path) -> Any:
    parsers: dict[str, Callable[[str], Any]]
    parsers = {".toml": tomllib.loads, ".json": _parse_json, ".yaml": _parse_yaml, ".yml": _parse_yaml}
    if path.suffix.lower() not in parsers:
        raise ValueError(f"The name of a config file must end in one of {', '.join(parsers)}.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError("A config file may have at most 1 MB, and this one is larger. Is it the right file?")
        # Text that was pasted from a web page has no-break spaces.
        settings = parsers[path.suffix.lower()](text.replace("\N{NO-BREAK SPACE}", " "))
    except UnicodeDecodeError as error:
        raise ValueError(f"The file is not in UTF-8: {error}. Save it again in that encoding.") from None
    except (tomllib.TOMLDecodeError, json.JSONDecodeError) as error:
        raise ValueError(f"This is not valid {path.suffix[1:].upper()}: {error}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not settings:
        raise ValueError("The file holds no settings. For the defaults, write at least one, such as the strategy.")
    return settings


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """JSON and YAML parsers let the last of two equal keys win without a word."""
    table = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise ValueError("A key must be a name, not a list or a table.")
        if key in table:
            raise ValueError(f"The key {key!r} is given twice. Remove one.")
        table[key] = value
    return table


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _parse_yaml(text: str) -> Any:
    import yaml

    # The base loader runs no tags and leaves every value as text, so 010 is ten and not eight.
    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            return _without_repeats(self.construct_pairs(node, deep))

    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"This is not valid YAML: {error}") from None
