"""Explaining a GPU's out-of-memory error: what filled the GPU, at which moment, and what to do about that.

torch raises the same error whatever the reason, and each reason needs other advice. `diagnose.py` asks here. This
module words the verdict and its figures, and gpu_reasons.py finds the reason.
"""

from __future__ import annotations

from ..node.wire.census import Census
from ..node.wire.evidence import Report
from ..text.words import shorten, show_size
from . import gpu_figures, kinds, phases
from .cause import Cause
from .gpu_facts import Facts, Reason
from .gpu_figures import Figures
from .gpu_reasons import further_advice, reason_for, without_figures
from .phases import Phase

_BEFORE_TRAINING = (Phase.STARTING, Phase.SET_UP, Phase.LOADING)
_NO_COUNT = "a log cannot show a leak: only a rank that the error ends under launch has its tensors counted"


def explain(cause: Cause, message: str, report: Report | None) -> Cause:
    """Return the cause of an out-of-memory error with this message, reworded to say when and why it came."""
    moment, census = phases.moment_of(cause.frames, report), report.census if report else None
    wording = f"{kinds.CUDA_OOM.wording} {moment}".rstrip()
    figures = gpu_figures.read(message)
    if figures is None:
        reason, lines = without_figures(moment, census), _what_the_census_found(census) if census else []
    else:
        facts = Facts(figures, moment, census or Census(is_complete=False), cause.traceback or "")
        reason = reason_for(facts)
        lines = [_who_has_the_gpu(figures), *_what_the_tensors_are(facts, reason)]
    fix = reason.fix if reason else kinds.CUDA_OOM.fix
    if reason:
        wording += f", {'likely ' if reason.is_inferred else ''}because {reason.because}"
        lines += reason.evidence
    if figures and not report and moment.phase not in _BEFORE_TRAINING and figures.request <= figures.total:
        lines.append(_NO_COUNT)
    if figures:
        fix = "\n".join(dict.fromkeys([*fix.splitlines(), *further_advice(figures, census)]))
    kind = kinds.CUDA_OOM.variant(wording, fix, admits_doubt=bool(reason and reason.is_inferred))
    return cause.explained(kind, cause.grade, *lines)


def _who_has_the_gpu(figures: Figures) -> str:
    others = "other processes" if figures.own is not None else "other processes and CUDA itself"
    parts = {
        "this rank's tensors": figures.allocated,
        "torch's unused cache": figures.cached,
        "its use outside torch": figures.outside_torch,
        others: figures.others,
    }
    limit = f"; the process is limited to {show_size(figures.allowed)}" if figures.allowed is not None else ""
    shown = _list(parts, least=0.01 * min(figures.total, figures.allowed or figures.total))
    return (
        f"of the GPU's {show_size(figures.total)}: {shown}{', ' if shown else ''}free {show_size(figures.free)}{limit}"
    )


def _what_the_tensors_are(facts: Facts, reason: Reason | None) -> list[str]:
    census = facts.census
    if not (facts.model_state or census.other) or facts.model_state > 1.05 * facts.figures.allocated:
        return []
    parts = _parts_of_the_model(census)
    for each in reason.holders[:4] if reason else ():
        name = f"`{shorten(each.name, 80)}`" if each.name else "kept tensors"
        parts[name] = parts.get(name, 0) + each.size
    is_in_a_pass = facts.moment.phase in (Phase.FORWARD, Phase.BACKWARD, Phase.EVALUATION)
    parts["activations and the rest" if is_in_a_pass else "the rest"] = facts.figures.allocated - sum(parts.values())
    cut_short = "" if census.is_complete else " (the count was cut short)"
    return [f"of those tensors: {_list(parts, least=1)}{cut_short}"]


def _what_the_census_found(census: Census) -> list[str]:
    shown = _list({**_parts_of_the_model(census), "other tensors": census.other}, least=1)
    return [f"this rank had on the GPU: {shown}"] if shown else []


def _parts_of_the_model(census: Census) -> dict[str, float]:
    return {
        "parameters": census.parameters,
        "buffers": census.buffers,
        "gradients": census.gradients,
        "DDP's buckets": census.buckets,
        "optimizer state": census.optimizer_state,
    }


def _list(parts: dict[str, float], least: float) -> str:
    return ", ".join(f"{name} {show_size(size)}" for name, size in parts.items() if size >= least)
