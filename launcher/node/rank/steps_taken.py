"""Telling how many training steps a rank had finished when its script raised, for the verdict to name the failed one.

The answer has the shape of `StepsTaken` in wire/census.py. The count is the watcher's (steps.py), so under `--no-watch`
there is none.
"""

from __future__ import annotations

import sys

from . import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from .steps import StepCounter

_MOST_VARIABLES = 5000


def steps_taken(counter: StepCounter | None, frames: list[FrameType]) -> dict[str, int] | None:
    """Return the count, or None if it is not known.

    A count of 0 may only mean that the script's steps cannot be seen. It is believed if the script has an optimizer
    at hand, and that has no state, which both unseen steps and a checkpoint would have given it.
    """
    if counter is None:
        return None
    if counter.steps:
        return {"here": counter.steps, "before": counter.resumed_at or 0}
    optimizer = getattr(sys.modules.get("torch.optim.optimizer"), "Optimizer", None)
    if optimizer is None:
        return None
    at_hand = [value for frame in frames for _, value in variables.of_frame(frame)][:_MOST_VARIABLES]
    at_hand += [value for owner in at_hand for value in list(variables.attributes(owner).values())[:200]]
    found = (variables.attributes(each).get("state") for each in at_hand if variables.is_a(each, optimizer))
    states = [[each for _, each in variables.parts(state)] for state in found if variables.is_a(state, dict)]
    if states and any(frame.f_code.co_name == "_init_group" for frame in frames):  # it is only now making its state
        return {"here": 0}
    return {"here": 0} if states and all(_is_of_the_first_step(state[0]) for state in states if state) else None


def _is_of_the_first_step(state: object) -> bool:
    """Tell whether an optimizer's state for one parameter is empty, or is what a first step leaves when it fails."""
    if type(state) is not dict:
        return False
    torch = sys.modules["torch"]
    count: Any = state.get("step")
    with torch._C.DisableTorchFunction():
        return not state or (type(count) is torch.Tensor and count.is_cpu and count.tolist() in (0, 1))
