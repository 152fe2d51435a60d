"""Rendering a table as aligned text."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

PLAIN_TEXT_WIDTH = 250


def render_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    right_align_values: bool = False,
    console: Console | None = None,
) -> str:
    """Return the table as text, without trailing spaces.

    `right_align_values` applies to every column but the first. `console` supplies the width and the terminal's
    styles; by default the text is plain, and markup in the cells is not interpreted.
    """
    columns = [Column(header[0], overflow="fold", no_wrap=True)]
    for name in header[1:]:
        columns.append(Column(name, overflow="fold", justify="right" if right_align_values else "left"))
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    if console is None:
        console = Console(markup=False, emoji=False, color_system=None, width=PLAIN_TEXT_WIDTH)
    with console.capture() as capture:
        console.print(table)
    _top_border, *lines = capture.get().splitlines()
    return "\n".join(line.rstrip() for line in lines)
