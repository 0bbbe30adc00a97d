"""Counting the replays of CUDA graphs, and the optimizer's steps in them, as a rank's progress.

A replay calls no hook of an optimizer and counts no collective, so a job whose whole step is a graph would look
stalled. torch has hooks for graphs only from 2.14 on, so this wraps three methods of `torch.cuda.CUDAGraph`.
"""

from __future__ import annotations

import sys
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .steps import StepCounter


class GraphCounter:
    """Counts `replays`, and tells the step counter of the steps that they take."""

    def __init__(self, counter: StepCounter) -> None:
        self.replays = 0
        self.is_capturing = False  # on any thread and stream
        self._counter, self._hooked = counter, False
        self._steps_before_the_capture = 0
        self._steps_in: dict[object, int] = {}  # by a weak reference to each graph that holds any

    @property
    def replays_steps(self) -> bool:
        return bool(self._steps_in)

    def hook_in(self) -> None:
        """Wrap the methods, once torch has them. It may be called again and again until then."""
        if self._hooked or not (graph := getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)):
            return
        self._hooked = True
        for name, note in (("capture_begin", self._began), ("capture_end", self._ended), ("replay", self._replayed)):
            if name in vars(graph):
                setattr(graph, name, _followed_by(getattr(graph, name), note))

    def _began(self, graph: object) -> None:
        self._steps_before_the_capture, self.is_capturing = self._counter.steps, True

    def _ended(self, graph: object) -> None:
        self.is_capturing = False
        if steps := self._counter.steps - self._steps_before_the_capture:
            self._counter.steps -= steps  # a step that is captured is not taken
            self._steps_in[ref(graph, self._steps_in.pop)] = steps

    def _replayed(self, graph: object) -> None:
        self.replays += 1
        for _ in range(self._steps_in.get(ref(graph), 0) if self._steps_in else 0):
            self._counter.begin_a_step()


def _followed_by(method: Callable[..., Any], note: Callable[[object], None]) -> Callable[..., Any]:
    def wrapper(graph: object, *args: object, **options: object) -> Any:
        result = method(graph, *args, **options)
        note(graph)
        return result

    sys.modules["functools"].update_wrapper(wrapper, method)  # torch has loaded it
    return wrapper
