"""The probe behind `launch profile`: on request, it has torch's profiler trace the next few steps.

Unlike the other probes it slows those steps, and waits for the GPU at their end. It gives way to a profiler of the
script's own, since torch allows one at a time. The answer is a file: the trace, or one that says why there is none.
"""

from __future__ import annotations

import contextlib
import os
import warnings
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .. import no_profile
from ..interruptions import is_from_a_signal_handler
from .scene import Probe, Scene, Trainee

_LONGEST_SECONDS = 30.0  # a trace ends with the first batch or step after this, since its events fill the memory
_GIVES_WAY = "the script is using torch's profiler itself"


class _Request(NamedTuple):
    steps: int
    path: str


class ProfilingProbe(Probe):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._request: _Request | None = None
        self._running: tuple[Any, str] | None = None  # our profiler, and the path for its trace
        self._last_step, self._ends_at = 0, 0.0
        # The script's own profilers, each with the id of the results that it had at its start. Its end gives it others.
        self._scripts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._is_our_call = False

    def ask(self, steps: int, path: str) -> None:
        """Have a trace begin after the next step. Any thread may call this."""
        self._request = _Request(steps, path)

    def after_a_turn(self, optimizer: Any, trainee: Trainee) -> None:
        if self._running and (self.scene.counter.steps >= self._last_step or monotonic() > self._ends_at):
            self._finish()
        elif self._request and not self._running:
            request, self._request = self._request, None
            self._begin(request)

    def after_any_batch(self, iterator: Any) -> None:
        if self._running and monotonic() > self._ends_at:
            self._finish()

    def at_the_end(self) -> None:
        self._finish(why_not="the script has ended")

    def before_a_profiler_starts(self, profiler: Any) -> None:
        if not self._is_our_call:
            self._finish(why_not=_GIVES_WAY)
            self._scripts[profiler] = id(profiler.kineto_results)

    def in_a_forked_child(self) -> None:
        """Keep a DataLoader's new worker from recording events for as long as it lives."""
        if self._running:
            self.scene.torch.autograd._enable_record_function(False)

    def _begin(self, request: _Request) -> None:
        torch = self.scene.torch
        if (
            any(id(each.kineto_results) == at_first for each, at_first in self._scripts.items())
            or torch.autograd._profiler_enabled()
        ):
            no_profile.write(request.path, _GIVES_WAY)
            return
        # Asking for CUDA's activity would start CUDA in a rank that does without.
        activities = [torch.profiler.ProfilerActivity.CPU]
        activities += [torch.profiler.ProfilerActivity.CUDA] if torch.cuda._initialized else []
        with self._calling_torch(request.path):
            profiler = torch.profiler.profile(activities=activities)
            profiler.start()
            self._running = profiler, request.path
            self._last_step, self._ends_at = self.scene.counter.steps + request.steps, monotonic() + _LONGEST_SECONDS

    def _finish(self, why_not: str = "") -> None:
        if not self._running:
            return
        (profiler, path), self._running = self._running, None
        with self._calling_torch(path):
            profiler.stop()
            if why_not:
                raise RuntimeError(why_not)
            profiler.export_chrome_trace(draft := path + ".draft")
            os.rename(draft, path)

    @contextlib.contextmanager
    def _calling_torch(self, path: str) -> Any:
        """Keep the profiler's warnings and errors from the script. An error becomes the answer."""
        self._is_our_call = True
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        except Exception as error:
            no_profile.write(path, str(error) or type(error).__name__)
            if is_from_a_signal_handler(error):
                raise
        finally:
            self._is_our_call = False
