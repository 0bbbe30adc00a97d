"""Making the page of `launch report --html`: one file, with its charts' library within it.

The template masks and escapes all text, and the page's own policy forbids any request.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from .. import __version__
from ..archive import invocation
from ..links.visit import Unreachable
from ..text.words import shorten
from ..views import code_changes
from ..views.account import Account
from ..views.log import Log
from . import charts, facts, flames
from .masking import PageMask

_LOG_LINES, _LONGEST_LINE = 200, 1000
_MOST_FILES, _MOST_LINES = 50, 400  # of changed code; the second is for each file
_MAIN_PACKAGES = (
    "python", "torch", "transformers", "accelerate", "deepspeed", "lightning", "pytorch-lightning", "trl", "peft",
    "datasets", "triton", "flash-attn",
)  # fmt: skip


def render(account: Account) -> str:
    mask = PageMask(account.run.run_id)

    def masked(value: object) -> object:
        return mask.text(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.dirname(__file__)), autoescape=True, finalize=masked, trim_blocks=True,
        lstrip_blocks=True, undefined=jinja2.StrictUndefined,
    )  # fmt: skip
    packages = invocation.read_packages(account.run.run_id) or {}
    figures = _figures(account)
    return templates.get_template("page.html.jinja").render(
        account=account, result=account.result, headline=facts.headline(account), remark=facts.remark(account),
        facts=facts.figures(account), restarts=facts.restarts(account.result), figures=figures,
        rank_table=facts.rank_table(account.series.ranks if account.series else []),
        code=code_changes.of(account.run), most_files=_MOST_FILES, most_lines=_MOST_LINES, packages=packages,
        main_packages={name: version for name, version in packages.items() if name.lower() in _MAIN_PACKAGES},
        log=_end_of_the_log(account, mask), version=__version__, plotly=Markup(get_plotlyjs() if figures else ""),
    )  # fmt: skip


def _figures(account: Account) -> dict[str, Any]:
    """Return the charts that there are figures for, by the ids of their places on the page."""
    if not (series := account.series):
        return {}
    axis, progress = charts.TimeAxis(series), account.result.progress
    found = {
        "timeline": charts.timeline(series, axis),
        "rate": charts.step_rate(series, axis),
        "memory": charts.memory(series, axis, progress.memory if progress else None),
        "split": charts.split_by_rank(series.ranks),
        "flames": flames.of_the_ranks(series.stacks),
        "workers": flames.of_the_workers(series.stacks),
    }
    return {name: figure for name, figure in found.items() if figure}


def _end_of_the_log(account: Account, mask: PageMask) -> list[str]:
    with contextlib.suppress(Unreachable):
        lines = (line.decode(errors="replace").rstrip("\n") for line in Log(account.run).tail(_LOG_LINES))
        # A line is masked before it is cut, or a part of a secret could stay.
        return [shorten(mask.text(line[: 4 * _LONGEST_LINE]), _LONGEST_LINE) for line in lines]
    return []
