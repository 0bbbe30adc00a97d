"""The probe behind the split of a rank's time: it notes the landmarks of each step, and who calls torch.save.

A wait for a batch costs nothing while the GPU has kernels queued. So where fetches take a noticeable time, an event is
put on the GPU's stream before and after each. The time between the two, by the GPU's clock, is how long it was idle.
"""

from __future__ import annotations

import sys
from collections import deque
from time import monotonic, thread_time
from typing import Any

from .. import landmarks, places
from .scene import Probe, Scene, Trainee, parameters_of

_NOTICEABLE_SHARE = 0.02  # of the time, for fetches to be timed on the GPU
_MOST_PENDING = 64  # pairs of events that the GPU has yet to reach
_LINES_OF_A_SAVE = 6  # in a training loop, from its call of torch.save on
_SUMS = ("seconds", "cpu_seconds", "timed_seconds", "idle_seconds", "passes")


class TimingProbe(Probe):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._sums = dict.fromkeys(_SUMS, 0.0)  # since the last `take`
        self._loader: dict[str, object] = {}  # the fields that describe the loader with the longest fetch since then
        self._longest = self._began_at = self._cpu_before = 0.0
        self._taken_at, self._is_noticeable = monotonic(), False
        self._stream: Any = None  # the one on which the optimizer steps, if that is on a GPU
        self._first_event: Any = None
        self._pending: deque[tuple[Any, Any, float]] = deque()  # a fetch's two events, and its seconds on the CPU
        self._landmarks = scene.landmarks
        self._of_the_rank: dict[str, object] = {}

    def take(self) -> dict[str, object]:
        """Return these fields of a `Sample`. The watcher's thread calls this."""
        sums, self._sums, self._longest = self._sums, dict.fromkeys(_SUMS, 0.0), 0.0
        before, self._taken_at = self._taken_at, monotonic()
        if sums["seconds"]:
            self._is_noticeable = sums["seconds"] > _NOTICEABLE_SHARE * (self._taken_at - before)
        return {**self._of_the_rank, "fetching": {**sums, **self._loader} if self._loader else None}

    def before_a_backward_pass(self, loss: Any) -> None:
        self._begin(landmarks.BACKWARD)

    def before_a_turn(self, optimizer: Any, trainee: Trainee) -> None:
        self._begin(landmarks.TURN)

    def before_a_batch(self) -> None:
        self._begin(landmarks.FETCH)
        is_timed = self._stream is not None and self._is_noticeable and len(self._pending) < _MOST_PENDING
        self._first_event = self._event() if is_timed else None
        self._cpu_before, self._began_at = thread_time(), monotonic()

    def after_any_batch(self, iterator: Any) -> None:
        ended, sums = monotonic(), self._sums
        began, self._began_at = self._began_at, 0
        if not began:  # it began where torch did not run plainly, or it holds another loader's fetch
            return
        self._begin(landmarks.AFTER_A_FETCH)
        sums["seconds"] += ended - began
        sums["cpu_seconds"] += thread_time() - self._cpu_before
        sums["passes"] += iterator._num_yielded == 1 and not getattr(iterator, "_persistent_workers", False)
        if self._first_event is not None:
            self._pending.append((self._first_event, self._event(), ended - began))
        if ended - began > self._longest:
            self._longest = ended - began
            self._loader = {"workers": iterator._num_workers, "at": self.scene.line_of_the_loader(iterator)}

    def after_a_turn(self, optimizer: Any, trainee: Trainee) -> None:
        self._landmarks.begin(landmarks.AFTER_A_TURN)
        while self._pending and self._pending[0][1].query():
            first, second, seconds = self._pending.popleft()
            self._sums["timed_seconds"] += seconds
            self._sums["idle_seconds"] += min(first.elapsed_time(second) / 1000, seconds)
        if trainee.turn == 1:
            self._note_the_loop(optimizer)
        if trainee.is_due and self._stream is not None:
            cuda, device = self.scene.torch.cuda, self._stream.device
            peak = cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["peak"]
            total = cuda.get_device_properties(device).total_memory
            self._of_the_rank = {**self._of_the_rank, "gpu_peak": peak, "gpu_total": total}

    def before_a_save(self) -> None:
        """Note the function that is calling torch.save. What else it does before it returns is saving too."""
        frame = sys._getframe().f_back
        while frame and not (frame.f_code.co_name == "save" and frame.f_code.co_filename.endswith("serialization.py")):
            frame = frame.f_back
        if not (
            frame and (caller := frame.f_back) and self._landmarks.loop and places.is_users(caller.f_code.co_filename)
        ):
            return
        file, name, steps = caller.f_code.co_filename, caller.f_code.co_name, self.scene.counter.steps
        if (file, name) in self._landmarks.loop:
            lines = (places.describe(file, caller.f_lineno + more, name) for more in range(1, _LINES_OF_A_SAVE))
            self._landmarks.save = steps, None, tuple(lines)
        else:
            self._landmarks.save = steps, (file, name), ()

    def _begin(self, leg: int) -> None:
        if self._landmarks.loop:  # until the first step, all is set-up
            self._landmarks.begin(leg)

    def _note_the_loop(self, optimizer: Any) -> None:
        frame = sys._getframe().f_back
        while frame:
            self._landmarks.loop |= {(frame.f_code.co_filename, frame.f_code.co_name)}
            frame = frame.f_back
        self._of_the_rank = {**self._of_the_rank, "framework": self.scene.framework()}
        weights = self.scene.peeker.local(next(iter(parameters_of(optimizer)), None))
        if weights is not None and weights.is_cuda and weights.numel():  # so that GPU has a context already
            self._stream = self.scene.torch.cuda.current_stream(weights.device)

    def _event(self) -> Any:
        return self._stream.record_event(self.scene.torch.cuda.Event(enable_timing=True))
