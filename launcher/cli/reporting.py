"""`launch report`, which says how a run went, or is going: as text, as its JSON report, or as a page of HTML."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator

from ..config import parsers
from ..config.job import parse_option
from ..console.layout import finding_rows, labelled, verdict_text
from ..console.tables import table
from ..errors import LaunchError
from ..node.system.private_dir import write_whole
from ..pages import facts
from ..results import to_report
from ..text.ansi import printable
from ..views import account as accounts
from ..views import catalogue
from ..views.account import Account
from .jobs import say

_MOST_FINDINGS = 12


def report(wanted: str | None, as_json: bool, page_path: str | None) -> None:
    path = None if page_path is None else parse_option("html", parsers.path, page_path)
    if path:
        _check_the_path(path, wanted)
    run = catalogue.to_look_at(wanted)
    with run.contact:
        account = accounts.of(run)
        if path:
            _write_the_page(account, path)
    if as_json:
        # A run without an end has neither failed nor succeeded.
        unknown = {} if account.has_ended else {"ok": None, "exit_code": None}
        print(json.dumps({**to_report(account.result), **unknown}, indent=1))
    elif not path:
        text = "".join(_paragraphs(account, coloured=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))
        print(text.encode(errors="backslashreplace").decode(), end="")


def _paragraphs(account: Account, coloured: bool) -> Iterator[str]:
    result = account.result
    yield "".join(f"{printable(line)}\n" for line in (facts.headline(account), facts.remark(account)) if line)
    rows = {
        "command": [result.command] if result.command else [],
        **{k: [v] for k, v in facts.figures(account).items()},
    }
    yield "\n" + labelled({**rows, "restarts": facts.restarts(result)}, coloured)
    caption, cells = facts.rank_table(account.series.ranks if account.series else [])
    if cells[2:]:
        yield "\n" + "".join(f"  {line}\n" for line in (caption, *table(cells).splitlines()) if line)
    for finding in result.findings[:_MOST_FINDINGS]:
        yield f"\n{printable(finding.summary)}\n{finding_rows(finding, coloured)}"
    if more := len(result.findings[_MOST_FINDINGS:]):
        yield f"\nand {more} more findings, which --json has\n"
    if result.verdict:
        yield "\n" + verdict_text(result.verdict, account.run.report_path, coloured)


def _check_the_path(path: str, wanted: str | None) -> None:
    """Refuse what is surely a slip, as in `launch report --html RUN`, and what would replace a file of another kind."""
    if os.path.isdir(path):
        raise LaunchError(f"--html: {path} is a folder. Name a file, such as {os.path.join(path, 'run.html')}.")
    if path.lower().endswith((".html", ".htm")) or path.startswith("/dev/"):
        return
    if os.path.exists(path):
        raise LaunchError(f"--html: {path} exists, and is no page. Name a file that ends in .html.")
    if wanted is None and catalogue.named(path)[0]:
        raise LaunchError(f"--html takes the name of a file, as in: launch report {path} --html run.html")


def _write_the_page(account: Account, path: str) -> None:
    from ..pages import page  # here, since its libraries are slow to load

    content = page.render(account).encode(errors="backslashreplace")
    try:
        if path.startswith("/dev/"):  # such as /dev/stdout, which must not be replaced
            with open(path, "ab") as file:
                file.write(content)
        else:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            write_whole(os.path.realpath(path), content)
    except OSError as error:
        raise LaunchError(f"--html: cannot write {path}: {error.strerror}. Name another file.") from None
    say(f"wrote {path}, for run {account.run.title}")
