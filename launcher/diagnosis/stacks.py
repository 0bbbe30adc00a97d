"""Ranks' stacks, as faulthandler prints them: where each one is, and which are the odd ones out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..node.wire.evidence import RankStack
from ..text.ranges import fold_numbers
from .tracebacks import Frame, frame_of, place

_COLLECTIVE = re.compile(r"(torch/distributed|torch/nn/parallel|deepspeed/comm)/")
_MAY_WAIT = ("_engine_run_backward", "backward", "synchronize")  # DDP reduces gradients inside these
_STATES = {"T": "stopped by a signal", "t": "held by a debugger", "D": "in uninterruptible sleep"}


class Stack(NamedTuple):
    frames: tuple[Frame, ...]  # the main thread's, outermost first
    state: str
    note: str = ""  # why there are no frames, and what the kernel knows

    @property
    def stuck(self) -> str:
        return _STATES.get(self.state, "")

    @property
    def waits_in(self) -> str:
        """Name the collective that the rank is in, if it is in one."""
        if self.stuck or not self.frames:
            return ""
        inner = self.frames[-1]
        in_torch = _COLLECTIVE.search(inner.file) or (inner.function in _MAY_WAIT and "/torch/" in inner.file)
        if not in_torch:
            return ""
        own = place(self.frames)
        below = self.frames[self.frames.index(own) + 1 :] if own else ()
        names = [
            frame.function for frame in below if frame.function != "wrapper" and not frame.function.startswith("_")
        ]
        return names[0] if names else inner.function

    def describe(self, many: bool) -> str:
        own = place(self.frames)
        where = f" at {own._replace(function='')}" if own else ""
        if self.waits_in:
            return f"{'wait' if many else 'waits'} in {self.waits_in}{where}"
        parts = [self.stuck] if self.stuck else []
        if own:
            parts.append(f"in {own.function}{where}")
        silent = f"not showing a Python stack ({self.note})" if self.note else "running, with no Python stack"
        return f"{'are' if many else 'is'} " + (", ".join(parts) or silent)


def parse(text: str, state: str = "", thread: str = "") -> Stack:
    """Take the thread whose heading holds `thread`, else the main one, which comes last."""
    blocks = re.split(r"^(?=Thread 0x|Current thread|Stack \()", text, flags=re.M)
    block = next((each for each in blocks if thread and each.startswith(thread) and "File" in each), blocks[-1])
    frames = (frame_of(line) for line in reversed(block.splitlines()))
    return Stack(tuple(frame for frame in frames if frame), state)


def from_dump(dump: RankStack) -> Stack:
    return parse(dump.text, dump.state)._replace(note=dump.note)


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    return f"rank{'s' if len(ranks) > 1 else ''} {fold_numbers(ranks)}"


def group(stacks: Mapping[int, Stack]) -> list[tuple[list[int], Stack]]:
    """Fold ranks that are in the same place, the largest group first."""
    groups: dict[str, tuple[list[int], Stack]] = {}
    for rank, stack in sorted(stacks.items()):
        groups.setdefault(stack.describe(False), ([], stack))[0].append(rank)
    return sorted(groups.values(), key=lambda each: -len(each[0]))


def summarise(stacks: Mapping[int, Stack], most: int = 5) -> list[str]:
    lines = [f"{name_ranks(ranks)} {stack.describe(len(ranks) > 1)}" for ranks, stack in group(stacks)]
    return lines if len(lines) <= most else [*lines[: most - 1], f"and ranks in {len(lines) - most + 1} more places"]


def odd_ones(stacks: Mapping[int, Stack], others_wait: bool = False) -> tuple[list[int], bool]:
    """Return the ranks that hold the others up, and whether that is more than a guess from their being few."""
    frozen = [rank for rank, stack in stacks.items() if stack.state in ("T", "t")]
    absent = [rank for rank, stack in stacks.items() if not stack.waits_in]
    if frozen and (others_wait or len(frozen) < len(stacks)):
        return sorted(frozen), True
    if absent and (others_wait or len(absent) < len(stacks)):
        # With NCCL a rank waits in whatever line next needs the GPU, so a large group may be waiting too.
        groups = group({rank: stacks[rank] for rank in absent})
        if len(groups) > 1 and len(groups[0][0]) > len(absent) / 2:
            return sorted(set(absent) - set(groups[0][0])), False
        return sorted(absent), all(stacks[rank].frames or stacks[rank].stuck for rank in absent)
    groups = group(stacks)
    if len(groups) > 1 and len(groups[0][0]) > len(groups[1][0]):
        return sorted(set(stacks) - set(groups[0][0])), False
    return [], False


def as_traceback(stack: Stack) -> str:
    return "\n".join(f'  File "{file}", line {line}, in {function}' for file, line, function in stack.frames)
