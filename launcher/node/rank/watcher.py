"""The *watcher*, which follows a rank's training from inside it, so that stalls and slow ranks can be reported.

It runs on a thread of responder.py. Up to 30 times a second it *glances* at the main thread, to see which line that is
at, and whether it is busy or waits for other ranks. Twice a second it sums that up with the count of steps, as a
`Sample` of wire/progress.py, which goes to the agent with what the probes have observed. It never imports torch, and
while the job goes on it never touches CUDA.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from time import monotonic, thread_time

from . import places, torch_adapter, traces
from .graphs import GraphCounter
from .importing import once_imported
from .steps import StepCounter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .probes.attaching import Probes

_GLANCE_PERIOD, _SAMPLE_PERIOD, _IDLE_PERIOD = 0.033, 0.5, 0.1  # seconds
_CPU_BUDGET = 0.006  # the watcher's share of a core. Where a glance costs more, glances are made less often
_GOLDEN_RATIO = 0.618034  # its multiples spread evenly, so the glances do not fall in step with training
# A backward pass is not taken to wait for a process group whose last collective is this much older than the newest.
_STALE_SECONDS = 60.0
_STANDSTILL_SECONDS = 2.0  # after this long without progress, NCCL's status is read with each sample


class Watcher:
    """Watches the thread whose id is `main`. Its caller alternates between waiting for `pause` and calling `look`."""

    def __init__(self, main: int) -> None:
        self._main = main
        self._counter, self._places = StepCounter(), places.Places()
        self._graphs = GraphCounter(self._counter)
        self._counter.hook_in(on_the_main_thread=True)  # after --preload, torch is there already
        self._graphs.hook_in()
        self._probes: Probes | None = None
        # `import torch` loads both. A hook on torch itself would stand in the traceback of an import that fails.
        once_imported(
            torch_adapter.DDP_MODULE, lambda _: once_imported(torch_adapter.LOADER_MODULE, self._attach_probes)
        )
        self._phase = self._last_collective_at = self._sampled_at = self._moved_at = 0.0
        # Seconds of this thread's CPU time. The first is a moving average, and includes the cost of sampling.
        self._cpu_per_glance = self._cpu_so_far = 0.0
        self._members: dict[str, dict[int, int]] = {}  # each process group's ranks, by its name
        self._collective_counts: dict[str, int] | None = {}  # by group. None while optimizer steps show the progress
        self._status: dict[str, tuple[str, float]] = {}  # each group's last collective, and when it was first seen
        self._nccl_status: dict[str, tuple[int, int, int]] = {}  # as of the last sample, during a standstill
        self._calls_at_last_sample = self._replays_at_last_sample = self._glances = self._waits_for_its_gpu = 0
        self._busy_at: dict[str, int] = {}  # by line, the glances since the last sample that found the rank busy
        self._current_line = self._joining = ""
        self._last_spot = (0, 0, 0)  # the frame, instruction and count of the optimizers' turns at the latest glance
        self._on_a_gpu = self._lacks_gloo_status = self._has_moved = False

    @property
    def counter(self) -> StepCounter:
        return self._counter

    def _attach_probes(self, _: object) -> None:
        try:
            from .probes.attaching import Probes

            self._probes = Probes(self._counter, self._graphs, self._main)
        except Exception:
            return  # this torch is too old, or its internals differ from what we expect. The script's import goes on

    def before_the_last_sample(self) -> None:
        """On the main thread, as the script exits: have the probes tell what they were still waiting with."""
        if self._probes:
            self._probes.at_the_end()

    def pause(self) -> float:
        """Return how long to wait until the next `look`."""
        if "torch" not in sys.modules:
            return _IDLE_PERIOD
        self._phase = (self._phase + _GOLDEN_RATIO) % 1
        between = min(max(self._cpu_per_glance / _CPU_BUDGET, _GLANCE_PERIOD), _IDLE_PERIOD)
        return between * (0.5 + self._phase) if self._has_moved else _IDLE_PERIOD

    def look(self) -> dict[str, object] | None:
        """Glance at the main thread, and return a sample if one is due."""
        if "torch" not in sys.modules:
            return None
        self._counter.hook_in()
        self._graphs.hook_in()
        self._glance()
        # Send a sample at the first step, so that even a short attempt tells at which step it resumed.
        has_begun = self._counter.calls and not self._calls_at_last_sample
        return self.sample(ending=False) if has_begun or monotonic() >= self._sampled_at + _SAMPLE_PERIOD else None

    def sample(self, ending: bool = True) -> dict[str, object] | None:
        """Sum up what has happened since the last sample. `ending` says that this is the rank's last."""
        if "torch" not in sys.modules:
            return None
        counter, moved = self._counter, self._has_moved_on()
        # Keep the last known groups, which a trace may need after they are destroyed.
        self._members = torch_adapter.members() or self._members
        self._on_a_gpu = torch_adapter.uses_a_gpu()
        status = self._nccl_status.values()
        sample = {
            "moved": moved,
            "steps": counter.steps,
            "first_step_at": counter.first_at,
            "last_step_at": counter.last_at,
            "glances": self._glances,
            "busy_at": self._busy_at,
            "sees_waiting": not (self._on_a_gpu or self._lacks_gloo_status),
            "has_peers": any(len(ranks) > 1 for ranks in self._members.values()),
            "at": self._current_line,
            "resumed_at": counter.resumed_at,
            "collectives": sum((self._collective_counts or {}).values()),
            "is_last": ending,
            "on_a_gpu": self._on_a_gpu,
            "waits_for_its_gpu": self._waits_for_its_gpu,
            "has_open_calls": any(each[0] != each[2] for each in status) if status else None,
            "joining": "" if moved else self._joining,
            "first_epoch": self._probes.scene.first_epoch if self._probes else None,
            "observations": (self._probes.take_observations() if self._probes else None) or None,
        }
        self._has_moved |= moved
        before, self._cpu_so_far = self._cpu_so_far, thread_time()
        # Move a quarter of the way to the new measurement, which is capped at 1 ms.
        self._cpu_per_glance += (
            min((self._cpu_so_far - before) / max(self._glances, 1), 0.001) - self._cpu_per_glance
        ) / 4
        self._calls_at_last_sample, self._glances, self._busy_at, self._sampled_at = counter.calls, 0, {}, monotonic()
        self._waits_for_its_gpu = 0
        return sample

    def trace(self, ending: bool) -> str:
        return traces.trace(torch_adapter.members() or self._members, ending)

    def _has_moved_on(self) -> bool:
        """Tell whether the rank has made progress since the last sample."""
        replays_before, self._replays_at_last_sample = self._replays_at_last_sample, self._graphs.replays
        if self._counter.calls > self._calls_at_last_sample or self._replays_at_last_sample > replays_before:
            self._collective_counts = None  # that shows progress, so collectives need not be counted
        elif not self._began_a_collective():
            return self._nccl_has_moved_on()
        self._moved_at, self._nccl_status = monotonic(), {}
        return True

    def _nccl_has_moved_on(self) -> bool:
        """Tell whether the GPU has completed calls that were enqueued long ago, or a send or a receive has begun."""
        if not (self._on_a_gpu and self._has_moved and monotonic() > self._moved_at + _STANDSTILL_SECONDS):
            return False
        before, self._nccl_status = self._nccl_status, torch_adapter.nccl_status()
        return bool(before) and any(before.get(name, each) != each for name, each in self._nccl_status.items())

    def _began_a_collective(self) -> bool:
        before, self._collective_counts = self._collective_counts, torch_adapter.counts()
        return before is not None and any(
            count and count != before.get(name) for name, count in self._collective_counts.items()
        )

    def _glance(self) -> None:
        frames = sys._current_frames()
        del frames[get_ident()]  # or a reference cycle would keep this frame and all the others alive
        if not (frame := frames.pop(self._main, None)):
            return
        self._current_line, doing = self._places.line(frame), self._places.doing(frame)
        self._joining = "" if self._has_moved else places.joining(frame)
        # Any of torch's calls may wait for the GPU. One that two glances in a row find the rank in is taken to.
        before, self._last_spot = self._last_spot, (id(frame), frame.f_lasti, self._counter.calls)
        lingers = doing != places.ON_THE_CPU and before == self._last_spot
        self._waits_for_its_gpu += self._on_a_gpu and (lingers or doing in (places.WAITING, places.READING_A_RESULT))
        # Where waiting cannot be seen, only work that is surely on the CPU counts as busy. In a backward pass gloo is
        # asked, and if asking is not safe, the glance is not counted.
        if self._on_a_gpu or self._lacks_gloo_status:
            busy = doing == places.ON_THE_CPU
        elif doing != places.BACKWARD:
            busy = doing != places.WAITING
        elif self._has_moved and not any("/torch/distributed/" in each.f_code.co_filename for each in frames.values()):
            busy = not self._awaits_gloo()
        else:
            return
        self._glances += 1
        if busy:
            self._busy_at[self._current_line] = self._busy_at.get(self._current_line, 0) + 1

    def _awaits_gloo(self) -> bool:
        """Tell whether a backward pass is waiting for a collective that gloo has not completed.

        Asking is safe only because no thread is in torch.distributed, and none can enter it while this call holds the
        GIL.
        """
        status, now = torch_adapter.gloo_status(), monotonic()
        self._lacks_gloo_status = status is None and bool(self._members)
        for group, (begun, _) in (status or {}).items():
            if self._status.get(group, ("", 0))[0] != begun:
                self._status[group] = begun, now
                self._last_collective_at = now
        open_groups = (group for group, (begun, complete) in (status or {}).items() if begun != complete)
        return any(self._status[group][1] > self._last_collective_at - _STALE_SECONDS for group in open_groups)
