"""`launch diff`, which prints how two runs differ. `views/comparing.py` works that out."""

from __future__ import annotations

import dataclasses
import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

from ..text.words import shorten, show_rate
from ..views import catalogue, comparing
from ..views.comparing import Comparison

_MOST_LINES = 200  # of one file. JSON has all
_MOST_LINES_OF_A_NEW_FILE = 10


def diff(first: str, second: str, as_json: bool) -> None:
    found = comparing.compare(catalogue.to_look_at(first), catalogue.to_look_at(second))
    if as_json:
        print(json.dumps({"version": comparing.VERSION, **dataclasses.asdict(found)}, indent=1))
    else:
        # A file's line may hold an escape sequence, which the terminal must not obey.
        print(*(re.sub(r"[\0-\x08\x0a-\x1f\x7f-\x9f]", "?", line) for line in _lines(found)), sep="\n")


def _lines(found: Comparison) -> Iterator[str]:
    for sign, run in zip("-+", found.runs, strict=True):
        name = f" ({run['name']})" if run["name"] else ""
        yield f"{sign} {run['run_id']}{name}: {'succeeded' if run['ok'] else run['verdict'] or 'it has no verdict'}"
    arguments = [shlex.join(words) for words in found.arguments or ()]
    commands = [run["command"] or "unknown" for run in found.runs] if found.options is None else []
    rates = [show_rate(rate) if rate else "unknown" for rate in found.rate] if any(found.rate) else []
    sections = {
        "command": _both(commands),
        "arguments": _both(arguments),
        "options": _changes(found.options),
        "packages": _changes(found.packages),
        "variables": [f"{name}: {change}" for name, change in (found.variables or {}).items()],
        "hosts": _both(found.hosts or []),
        "rate": _both(rates),
        "findings": _both([", ".join(kinds) or "none" for kinds in found.findings or ()]),
        "code": [line for file in found.code or () for line in _of_a_file(file)],
    }
    for title, lines in sections.items():
        if lines:
            yield from ("", f"{title}:", *(f"  {line}" for line in lines))
    same = [title for title, lines in sections.items() if not lines and getattr(found, title, None) in ([], {})]
    yield from ["", f"the same: {', '.join(same)}"] if same else []
    yield from (f"unknown {text}" for text in found.unknown)


def _both(sides: list[str]) -> list[str]:
    return [f"{sign} {side}" for sign, side in zip("-+", sides, strict=False)]


def _changes(pairs: dict[str, list[Any]] | None) -> list[str]:
    return [f"{name}: {_shown(before)} -> {_shown(after)}" for name, (before, after) in (pairs or {}).items()]


def _shown(value: object) -> str:
    return "(none)" if value is None else value if isinstance(value, str) else json.dumps(value)


def _of_a_file(file: dict[str, Any]) -> Iterator[str]:
    most = _MOST_LINES if file["change"] == "changed" else _MOST_LINES_OF_A_NEW_FILE
    yield f"{file['path']}: {file['change']}"
    yield from (f"  {shorten(line, 300)}" for line in file["lines"][:most])
    if left := len(file["lines"][most:]):
        yield f"  and {left:,} more lines, which --json has"
