"""Telling when in training an exception was raised: in which phase, such as the backward pass, and in which step.

The phase is read from the traceback's frames, so a saved log shows it too. The step comes from the rank's own count.
"""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..node.wire.evidence import Report
from .frames import Frame


class Phase(enum.Enum):
    """A part of a training script. The value is how a verdict says it."""

    UNKNOWN = ""
    STARTING = "as the rank began to use it"
    SET_UP = "while setting up the model"
    LOADING = "while loading a checkpoint"
    FORWARD = "in the forward pass"
    BACKWARD = "in the backward pass"
    OPTIMIZER = "in the optimizer's update"
    EVALUATION = "in evaluation"
    SAVING = "while saving a checkpoint"

    @property
    def is_part_of_a_step(self) -> bool:
        return self in (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)


class Moment(NamedTuple):
    """A phase, and the steps that were finished before it: by this process, or None if unknown, and by earlier ones."""

    phase: Phase
    steps: int | None = None
    steps_before: int = 0

    @property
    def step(self) -> int | None:
        """Return the number, from 1, of the step that was under way. Between steps, return that of the last one."""
        if self.steps is None or not (self.steps or self.phase.is_part_of_a_step):
            return None
        return self.steps_before + self.steps + (self.phase.is_part_of_a_step or self.phase == Phase.UNKNOWN)

    def __str__(self) -> str:
        if self.step is None:
            return self.phase.value or ("before the first step had ended" if self.steps == 0 else "")
        link = "in" if self.phase == Phase.UNKNOWN else "of" if self.phase.is_part_of_a_step else "after"
        return f"{self.phase.value} {link} step {self.step}".lstrip()


# Each pattern is searched for in a frame's "FILE:FUNCTION".
_BACKWARD = re.compile(r"/torch/autograd/\w+\.py:(backward|grad|_engine_run_backward)$|/deepspeed/.*:backward$")
_FORWARD = re.compile(r":(forward|_call_impl|training_step|compute_loss)$|/torch/nn/functional\.py:")
_OPTIMIZER = re.compile(
    r"/torch/optim/\w+\.py:(?!__init__|load_state_dict|state_dict|add_param_group)|/deepspeed/.*:step$"
    r"|/torch/nn/utils/clip_grad\.py:|/grad_scaler\.py:(step|unscale_)$"
)
_EVALUATION = re.compile(
    r":(?!\w*train)((\w+_)?(eval|evaluate|evaluation|val|valid|validate|validation|predict|prediction|inference)(_\w+)?"
    r"|_\w*evaluat\w+|test(_step|_epoch|_loop|_model)?|estimate_loss)$"
)
_TRAINING = re.compile(r":_?(train|fit)\w*$")
_OTHER_PHASES = (
    (Phase.STARTING, r":(set_device|_lazy_init|mem_get_info|init_process_group|_new_process_group_helper)$"),
    (Phase.SAVING, r":_?(save|(save|write)_(checkpoint|ckpt|model|pretrained|state)\w*|(get_\w*)?state_dict)$"),
    (Phase.SET_UP, r":from_pretrained$"),
    (Phase.LOADING, r"/(torch/serialization|safetensors/\w+)\.py:_?load|:_?load_(state_dict|(from_)?checkpoint|ckpt)$"),
    (Phase.SET_UP, r"/torch/(nn|optim|distributed/fsdp)/.*:(__init__|_apply|fully_shard)$|/deepspeed/.*:initialize$"),
)


def moment_of(frames: Sequence[Frame], report: Report | None) -> Moment:
    """Return the moment of an exception with these frames, the outermost first. A saved log has no `report`."""
    phase = _phase_of(tuple(frames))
    if phase == Phase.FORWARD and report and report.census and report.census.is_evaluating:
        phase = Phase.EVALUATION
    return Moment(phase, report.steps.here, report.steps.before) if report and report.steps else Moment(phase)


@functools.lru_cache(64)  # a thousand ranks may have the same traceback
def _phase_of(frames: tuple[Frame, ...]) -> Phase:
    places = [f"{frame.file}:{frame.function}" for frame in frames]

    def innermost(pattern: re.Pattern[str]) -> int:
        return max((index for index, place in enumerate(places) if pattern.search(place)), default=-1)

    # A backward pass may run a forward one again, and an optimizer may run both, in a closure.
    if innermost(_BACKWARD) >= 0:
        return Phase.BACKWARD
    if innermost(_OPTIMIZER) > innermost(_FORWARD):
        return Phase.OPTIMIZER
    if innermost(_FORWARD) < 0:
        for phase, pattern in _OTHER_PHASES:
            if innermost(re.compile(pattern)) >= 0:
                return phase
    if innermost(_EVALUATION) > innermost(_TRAINING):
        return Phase.EVALUATION
    return Phase.FORWARD if innermost(_FORWARD) >= 0 else Phase.UNKNOWN
