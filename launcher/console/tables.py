"""Tables for the commands that list things, such as `launch ps`, `check` and `top`. rich lays them out.

Starting a job does not need this module, and the launcher that leads a detached job must not import it: it has no rich.
"""

from __future__ import annotations

import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..text.ansi import printable

_NO_WRAPPING = 1_000_000  # columns: a row stays one line, for grep and awk


def grid(rows: Sequence[Sequence[object]], styles: Sequence[str] = ()) -> Table:
    """Make a table without borders. A cell is only ever text, never markup. `styles` has one for each row, if any."""
    made = Table.grid(padding=(0, 2))
    for _ in rows[0][1:]:
        made.add_column(no_wrap=True)
    made.add_column()  # where the terminal is narrow, the last column is the one that shrinks
    for number, row in enumerate(rows):
        cells = (Text(printable(str(cell)), no_wrap=True, overflow="ellipsis") for cell in row)
        made.add_row(*cells, style=styles[number] if styles else None)
    return made


def table(rows: Sequence[Sequence[object]]) -> str:
    """Lay rows out as plain text, which is the same on a terminal and in a pipe."""
    text = io.StringIO()
    Console(file=text, width=_NO_WRAPPING, color_system=None, force_jupyter=False).print(grid(rows))
    return "".join(line.rstrip() + "\n" for line in text.getvalue().split("\n")[:-1])
