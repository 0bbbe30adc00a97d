"""Counting a rank's training steps, by a hook that torch calls after each `optimizer.step()`.

The hook runs on the script's own thread. The watcher (watcher.py) reads the count, and sends it to the agent.
"""

from __future__ import annotations

import sys
from _weakref import ref
from time import monotonic

from . import torch_adapter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Callable

_MOST_OPTIMIZERS = 4096  # some scripts have one for each parameter
_THE_SCRIPT, _AN_OPTIMIZER, _DEEPSPEED = range(3)


class StepCounter:
    """Counts the script's steps. In one of those, each of several optimizers may have a turn, as in a GAN.

    `calls` counts the turns. `resumed_at` is how many steps the optimizer had behind it at the start, if that is known.
    """

    def __init__(self) -> None:
        self.steps = self.calls = 0
        self.resumed_at: int | None = None
        self.first_at = self.last_at = 0.0
        self._hooked = False
        self._known: set[object] = set()  # weak references
        self._have_stepped: set[object] = set()
        self._newcomers: list[object] = []  # each began a step, and none has had a second turn since
        self._autograd_count: int | None = None

    def hook_in(self, on_the_main_thread: bool = False) -> None:
        """Install the hook, once torch's optimizers are loaded. It may be called again and again until then."""
        hooks, is_compiling = torch_adapter.step_hooks(), torch_adapter.compile_test()
        if self._hooked or hooks is None or is_compiling is None:
            return
        self._hooked = True
        # An optimizer that is going through the hooks would raise if they changed.
        if on_the_main_thread or not hooks or not torch_adapter.may_have_an_optimizer():
            hooks["launch"] = _hook(is_compiling, self._count)

    def _count(self, optimizer: object) -> None:
        """Count one optimizer's turn. It begins a step if that optimizer has had a turn in this step already.

        The turn of an unknown optimizer begins one if a forward pass came before it.
        """
        try:
            self.calls += 1
            caller, key = _called_by(sys._getframe(2)), ref(optimizer)
            if caller == _AN_OPTIMIZER:
                return
            if not self.steps and (taken := torch_adapter.steps_taken(optimizer)):
                self.resumed_at = taken - 1
            before, self._autograd_count = self._autograd_count, torch_adapter.autograd_count()
            after_a_forward_pass = before is None or before != self._autograd_count
            if caller == _DEEPSPEED and not after_a_forward_pass:
                return
            if key in self._known:
                if self._take_back_turns(key) or key in self._have_stepped:
                    self._begin_a_step()
            elif after_a_forward_pass:
                self._newcomers.append(key)
                self._begin_a_step()
            if len(self._known) > _MOST_OPTIMIZERS:
                self._known.clear()
                self._newcomers.clear()
            self._known.add(key)
            self._have_stepped.add(key)
        except Exception:
            return  # a count that is wrong is better than a job that fails

    def _take_back_turns(self, returning: object) -> int:
        """Uncount the steps that new optimizers began, now that an older one returns, and return their number.

        A new optimizer may replace the old one. But if the old one returns, as in a GAN, they shared a step.
        """
        if not (newcomers := self._newcomers):
            return 0
        shared = len(newcomers) - (newcomers.index(returning) + 1 if returning in newcomers else 0)
        self.steps -= shared
        newcomers.clear()
        return shared

    def _begin_a_step(self) -> None:
        self._have_stepped.clear()
        self.last_at = monotonic()
        self.first_at = self.first_at or self.last_at
        self.steps += 1


def _called_by(wrapper: FrameType) -> int:
    """Tell who called `step`: an optimizer may call another's, and DeepSpeed calls one for each group of parameters."""
    caller = wrapper.f_back
    for _ in range(4):
        if caller is None:
            break
        if caller.f_code is wrapper.f_code:
            return _AN_OPTIMIZER
        if "/deepspeed/runtime/" in caller.f_code.co_filename:
            return _DEEPSPEED
        caller = caller.f_back
    return _THE_SCRIPT


def _hook(is_compiling: Callable[[], bool], count: Callable[[object], None]) -> Callable[..., None]:
    def after_a_step(optimizer: object, args: object, kwargs: object) -> None:
        if not is_compiling():  # a traced count would break the graph, or have it compiled again at every step
            count(optimizer)

    return after_a_step
