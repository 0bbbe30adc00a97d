"""Adding up where a rank's time goes, from the watcher's *glances* at the thread that trains.

Hooks cut the time into legs, whose seconds are known exactly: see landmarks.py. In each sample, a leg's seconds go
to the glances that fell in it. So chance only bears on how the time within a leg is divided.

A glance needs the GIL. So it comes late while the thread runs Python, and finds it at its next long native call. It
counts for the leg in which it was due.
"""

from __future__ import annotations

import sys
from time import monotonic

from . import landmarks, places
from .phases import CHECKPOINT, COMMUNICATION, COMPUTE, DATA, OTHER, Sighting, StackReader
from .save_tally import SaveTally
from .thread_state import ThreadState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from .steps import StepCounter

# For a leg that has ended while a glance waited for the GIL: its phase, and what stands for its stack if none is known.
_PYTHON_IN = {
    landmarks.FETCH: (DATA, "torch/utils/data/dataloader.py in __next__"),
    landmarks.AFTER_A_FETCH: (COMPUTE, "a forward pass"),
    landmarks.BACKWARD: (COMPUTE, "a backward pass"),
    landmarks.TURN: (COMPUTE, "an optimizer's step"),
    landmarks.AFTER_A_TURN: (OTHER, "between two steps"),
}
# These legs hold more than their names say: the fetch that ends an epoch, and a forward pass without a DataLoader.
_MIXED = {(landmarks.FETCH, landmarks.FETCH), (landmarks.AFTER_A_TURN, landmarks.BACKWARD)}
_LATE_SECONDS = 0.02  # a glance that is later than this was held up by a native call, and still finds the thread there


class _Leg:
    """One leg's part of a sample."""

    def __init__(self) -> None:
        self.seconds = 0.0
        # By a sighting, its phase and whether the rank waits for others: the time from each glance to the one before.
        self.weights: dict[tuple[Sighting, str, bool], float] = {}


class TimeSplit:
    """One rank's glances since its last sample. The watcher keeps `on_a_gpu` and `has_peers` up to date."""

    def __init__(self, counter: StepCounter) -> None:
        self.landmarks, self.at, self.glances = landmarks.Landmarks(), "", 0
        self.on_a_gpu = self.has_peers = False
        self._counter, self._reader, self._saves = counter, StackReader(), SaveTally()
        self._thread_state: ThreadState | None = None  # from the start of training on
        self._due_at, self._sleeps = 0.0, 0  # when the next glance is due, and the watcher's sleeps until its pause
        self._sees_sleep = True
        self._began_at = monotonic()
        self._glanced_at = self._began_at
        self._counted: dict[int, float] = {}  # by leg, its seconds up to its latest glance
        self._uncounted: dict[int, _Leg] = {}  # the legs that have had a glance since the last sample
        self._import_seconds, self._waits_for_its_gpu, self._has_stepped = 0.0, 0, False
        self._busy_at: dict[str, int] = {}
        self._last_spot = (0, 0, 0)  # the frame, instruction and count of the optimizers' turns at the latest glance
        self._last_seen: dict[tuple[int, str], Sighting] = {}  # by leg and phase

    def expect(self, seconds: float, is_training: bool) -> None:
        """Note that the watcher is about to pause for so long."""
        if is_training and not self._thread_state and "ctypes" in sys.modules:
            self._thread_state = ThreadState()
        self._due_at, self._sleeps = monotonic() + seconds, self._thread_state.own_sleeps() if self._thread_state else 0

    def glance(self, frame: FrameType, native_id: int, is_training: bool) -> None:
        """Look at a thread's innermost frame."""
        waits_in_backward = self._waits_in_backward(frame, native_id)  # first, before the thread can want the GIL
        now, steps = monotonic(), self._counter.steps
        has_waited = bool(self._thread_state and self._thread_state.own_sleeps() > self._sleeps + 1)
        moment = self._due_at if has_waited and 0 < now - self._due_at < _LATE_SECONDS else now
        leg, so_far, next_leg = self.landmarks.at(moment)
        seconds = max(so_far - self._counted.get(leg, 0), 0)
        self._counted[leg] = self._counted.get(leg, 0) + seconds
        before, self._glanced_at = self._glanced_at, moment
        saved_at_step, saver, next_lines = self.landmarks.save
        seen = self._reader.read(frame, self.landmarks.loop, saver if saved_at_step == steps else None)
        self.at = seen.at
        if not steps and seen.is_importing:
            self._import_seconds += seconds
        if steps and not self._has_stepped:  # all that came before was the script's set-up
            self._has_stepped, self._uncounted = True, {}
            if leg == landmarks.START:
                return
        if steps or is_training:
            seen = self._as_it_was(seen, leg, next_leg, is_late=moment < now)
            goes_on_saving = self._saves.may_go_on_saving(seen, next_lines if saved_at_step == steps else ())
            phase, is_waiting = self._judge(
                seen, CHECKPOINT if goes_on_saving else seen.phase, waits_in_backward, frame
            )
            if phase == CHECKPOINT:
                self._saves.note(steps, since=before)
            part, key = self._uncounted.get(leg) or self._uncounted.setdefault(leg, _Leg()), (seen, phase, is_waiting)
            part.seconds += seconds
            part.weights[key] = part.weights.get(key, 0) + max(moment - before, 1e-6)

    def take(self) -> dict[str, object]:
        """Return these fields of a `Sample`, and begin the next."""
        spent: dict[str, dict[str, float]] = {}
        stacks: dict[str, float] = {}
        for leg in self._uncounted.values():
            scale = leg.seconds / sum(leg.weights.values())
            for (seen, phase, is_waiting), weight in leg.weights.items():
                by_line, stack = spent.setdefault(phase, {}), f"{phase};{seen.stack}"
                by_line[seen.at] = by_line.get(seen.at, 0) + weight * scale
                stacks[stack] = stacks.get(stack, 0) + weight * scale
                if phase == CHECKPOINT:
                    self._saves.add(seen.at, weight * scale, is_waiting, is_a_guess=seen.phase != CHECKPOINT)
        fields = {
            "glances": self.glances,
            "busy_at": self._busy_at,
            "sees_waiting": self._sees_waiting,
            "at": self.at,
            "waits_for_its_gpu": self._waits_for_its_gpu,
            "spent": spent,
            "stacks": stacks,
            "set_up_since": self._began_at + self._import_seconds,
            "saves": self._saves.fields(self._counter.steps),
        }
        self.glances, self._waits_for_its_gpu, self._busy_at, self._uncounted = 0, 0, {}, {}
        return fields

    @property
    def _sees_waiting(self) -> bool:
        return self._sees_sleep and not self.on_a_gpu

    def _waits_in_backward(self, frame: FrameType, native_id: int) -> bool:
        """Tell whether a backward pass on the CPU is asleep, which means that DDP waits for other ranks."""
        if self.on_a_gpu or not self.has_peers or self._reader.places.doing(frame) != places.BACKWARD:
            return False
        is_asleep = self._thread_state.is_asleep(native_id) if self._thread_state else False
        self._sees_sleep = is_asleep is not None
        return bool(is_asleep)

    def _as_it_was(self, seen: Sighting, leg: int, next_leg: int | None, is_late: bool) -> Sighting:
        """Return where the thread was when the glance was due. If that has waited for the GIL, it was in Python."""
        is_between_steps = leg == landmarks.AFTER_A_TURN and self.landmarks.has_had(landmarks.FETCH)
        has_gone_on = is_late and is_between_steps and seen.phase in (COMMUNICATION, COMPUTE) and not seen.runs_torch
        if next_leg is None and not has_gone_on:
            self._last_seen[leg, seen.phase] = seen
        elif leg in _PYTHON_IN and (leg, next_leg) not in _MIXED:
            phase, place = _PYTHON_IN[leg]
            return self._last_seen.get((leg, phase)) or Sighting(phase, places.ON_THE_CPU, place, place)
        return seen

    def _judge(self, seen: Sighting, phase: str, waits_in_backward: bool, frame: FrameType) -> tuple[str, bool]:
        """Count a glance, and return its phase and whether the rank waits for others."""
        doing = seen.doing
        is_waiting = doing == places.WAITING or (waits_in_backward and doing == places.BACKWARD)
        if is_waiting and phase == COMPUTE:
            phase = COMMUNICATION
        if phase == COMMUNICATION and not (self.has_peers and self._sees_waiting):
            phase = COMPUTE  # a wait for the GPU is for its kernels and its collectives alike
        elif phase == DATA and self.on_a_gpu and doing == places.READING_A_RESULT:
            phase = COMPUTE  # the copy of a batch waits for all that the GPU has queued
        self.glances += 1
        # Any of torch's calls may wait for the GPU. One that two glances in a row find the rank in is taken to.
        before, self._last_spot = self._last_spot, (id(frame), frame.f_lasti, self._counter.calls)
        lingers = doing != places.ON_THE_CPU and before == self._last_spot
        self._waits_for_its_gpu += self.on_a_gpu and (lingers or doing in (places.WAITING, places.READING_A_RESULT))
        # Where waiting cannot be seen, only work that is surely on the CPU counts as busy.
        is_busy = not is_waiting if self._sees_waiting else doing == places.ON_THE_CPU
        if is_busy and phase != CHECKPOINT:  # which is no part of a step, and so makes no rank a slow one
            self._busy_at[seen.at] = self._busy_at.get(seen.at, 0) + 1
        return phase, is_waiting
