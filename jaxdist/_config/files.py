"""Config files in TOML, JSON and YAML, within bounds: a few hundred bytes can ask a parser for hours and gigabytes."""

import itertools
import json
import re
import reprlib
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

MAX_BYTES = 1_000_000
MAX_VALUES = 5_000
MAX_DEPTH = 16
_MAX_TEXT = 2_000
_MAX_BRACKETS = 50

_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}", re.MULTILINE)


def too_many_values() -> ValueError:
    return ValueError(f"The config expands to more than {MAX_VALUES:,} values. Is it the right file?")


def too_deep() -> ValueError:
    return ValueError(f"The config is nested too deeply: it may have {MAX_DEPTH} levels.")


def shortened(error: Exception) -> str:
    """An error may quote a value in full. Its start names the setting, and its end gives the rule or the place."""
    text = str(error)
    return text if len(text) <= 500 else f"{text[:200]} ... {text[-295:]}"


def check_dotted_keys(toml: str) -> None:
    """The parser's time and memory grow with the square of a key's parts, so this comes before it."""
    if _LONG_KEY.search(toml):
        raise too_deep()


def check_expansion(settings: Any) -> None:
    """Walks the settings as the config will, so a YAML alias counts each time that it is used."""
    pending, count = [(settings, 0)], 1
    while pending:
        value, depth = pending.pop()
        if isinstance(value, str):
            _check_text(value)
        elif isinstance(value, Mapping | list):
            children = [*value, *value.values()] if isinstance(value, Mapping) else value
            count += len(children)
            if count > MAX_VALUES:
                raise too_many_values()
            if depth >= MAX_DEPTH:
                raise too_deep()
            pending += [(child, depth + 1) for child in children]


def _check_text(text: str) -> None:
    if len(text) > _MAX_TEXT:
        raise ValueError(f"{reprlib.repr(text)} has {len(text):,} characters, but at most {_MAX_TEXT:,} are allowed.")
    if len(text) <= _MAX_BRACKETS:
        return
    depth = 0
    for bracket in re.findall(r"[()]", text):  # Compiling a regular expression recurses into each group.
        depth = depth + 1 if bracket == "(" else max(0, depth - 1)
        if depth > _MAX_BRACKETS:
            raise ValueError(f"{reprlib.repr(text)} nests more than {_MAX_BRACKETS} brackets. Write it more simply.")


def read_settings(path: Path) -> Any:
    parsers: dict[str, Callable[[str], Any]]
    parsers = {".toml": _parse_toml, ".json": _parse_json, ".yaml": _parse_yaml, ".yml": _parse_yaml}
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
        raise too_deep() from None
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


def _parse_toml(text: str) -> Any:
    check_dotted_keys(text)
    return tomllib.loads(text)


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _parse_yaml(text: str) -> Any:
    import yaml

    nodes = itertools.count(1)

    # The base loader runs no tags and leaves every value as text, so 010 is ten and not eight.
    class Loader(yaml.BaseLoader):
        def fetch_flow_collection_start(self, token: Any) -> None:
            if self.flow_level > MAX_DEPTH:  # The scanner's time grows with the square of it.
                raise too_deep()
            super().fetch_flow_collection_start(token)

        def compose_node(self, parent: Any, index: Any) -> Any:
            if next(nodes) > MAX_VALUES:
                raise too_many_values()
            return super().compose_node(parent, index)

        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            return _without_repeats(self.construct_pairs(node, deep))

    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"This is not valid YAML: {error}") from None
