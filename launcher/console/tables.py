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


def table(rows: Sequence[Sequence[object]]) -> str:
    """Lay rows out as plain text, which is the same on a terminal and in a pipe. A cell is never read as markup."""
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    text = io.StringIO()
    Console(file=text, width=_NO_WRAPPING, color_system=None, force_jupyter=False).print(grid)
    return "".join(line.rstrip() + "\n" for line in text.getvalue().split("\n")[:-1])
