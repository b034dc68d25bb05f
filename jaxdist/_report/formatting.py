"""Tables, names, sizes and times as people read them."""

import collections
import html
import io
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

Row = tuple[str, ...]


class DisplayTable(NamedTuple):
    """A table that can be shown as text or as HTML."""

    header: Row
    align: str  # "<" or ">" for each column
    rows: Sequence[Row]

    def text(self) -> str:
        import rich.box
        import rich.console
        import rich.table
        import rich.text

        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for title, side in zip(self.header, self.align, strict=True):
            table.add_column(title, justify="left" if side == "<" else "right", overflow="fold")
        for row in self.rows:
            table.add_row(*map(rich.text.Text, row))  # as Text, a name in brackets is not taken for markup
        out = io.StringIO()
        rich.console.Console(file=out, width=120, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in out.getvalue().splitlines())

    def html(self) -> str:
        def line(tag: str, row: Row, style: str = "") -> str:
            sides = ("left" if side == "<" else "right" for side in self.align)
            cells = (
                f'<{tag} style="text-align:{side};padding:2px 14px 2px 0;{style}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        head = line("th", self.header, "border-bottom:1px solid #8888")
        body = "".join(line("td", row) for row in self.rows)
        style = "font-size:inherit;border-collapse:collapse;margin:12px 0;font-variant-numeric:tabular-nums"
        return f'<table style="{style}"><thead>{head}</thead><tbody>{body}</tbody></table>'


class _FoldedNames(NamedTuple):
    """`size` names that differ only in their numbers, and the value that they share."""

    name: str
    size: int
    value: Any


def fold(named: Iterable[tuple[str, Hashable]]) -> list[_FoldedNames]:
    """Merges equal values whose names differ only in their numbers, as `layers/{0..31}/kernel`."""
    groups = collections.defaultdict(list)
    for name, value in named:
        pieces = re.split(r"(\d+)", name)
        groups[tuple(pieces[::2]), value].append(pieces)
    return [
        _FoldedNames("".join(map(_number_range, zip(*names, strict=True))), len(names), value)
        for (_, value), names in groups.items()
    ]


def _number_range(pieces: Sequence[str]) -> str:
    if len(set(pieces)) == 1:
        return pieces[0]
    numbers = set(map(int, pieces))
    return f"{{{min(numbers)}..{max(numbers)}}}" if max(numbers) - min(numbers) < len(numbers) else "*"


def in_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB", "PiB"):
        if count < 999.5 or unit == "PiB":
            break
        count /= 1024
    return f"{count:.3g} {unit}"


def in_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms"
