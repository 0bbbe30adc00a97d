"""Hooking the probes into torch, and keeping whatever goes wrong in one of them from the script.

The hooks are torch's global ones for optimizers and modules, and descriptors on a few methods: see hooks.py.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from collections import deque
from typing import Any, Callable
from weakref import ref

from .. import torch_adapter
from ..graphs import GraphCounter
from ..interruptions import is_from_a_signal_handler
from ..landmarks import Landmarks
from ..steps import StepCounter
from .batches import BatchProbe
from .finite import FiniteProbe
from .hooks import AfterEachCall, BeforeEachCall, hide_from_the_compiler
from .marks import MarkProbe
from .passes import PassProbe
from .profiling import ProfilingProbe
from .replicas import ReplicaProbe
from .scene import Probe, Scene, Trainee
from .timing import TimingProbe

_PROBES = (ReplicaProbe, FiniteProbe, BatchProbe, PassProbe, MarkProbe)
_MOST_OPTIMIZERS = 8  # that are followed at a time. Some scripts have one for each parameter
_MOST_CALLS = 2000  # of modules, that are heard of after one turn
_MOST_UNSENT = 1024  # observations
_KEY = "launch"  # in torch's dicts of hooks. Registering in the public way would use up one of its handle ids


class Probes:
    """All probes of a rank, whose main thread has the id `main`. torch's modules and DataLoader have to be loaded."""

    def __init__(self, counter: StepCounter, graphs: GraphCounter, landmarks: Landmarks, main: int) -> None:
        torch = self._torch = sys.modules["torch"]
        for function in (BeforeEachCall.__get__, AfterEachCall.__get__, AfterEachCall.pass_on):
            hide_from_the_compiler(torch, function)
        self._main, self._graphs = main, graphs
        self._unsent: deque[tuple[str, object]] = deque(maxlen=_MOST_UNSENT)
        self.scene = Scene(torch, counter, landmarks, self._tell)
        self.timing, self.profiling = TimingProbe(self.scene), ProfilingProbe(self.scene)
        self._use([self.timing, *(probe(self.scene) for probe in _PROBES), self.profiling])
        self._trainees: dict[ref[Any], Trainee] = {}
        self._optimizers_so_far = self._calls_left = 0
        modules, loaders = sys.modules["torch.nn.modules.module"], sys.modules[torch_adapter.LOADER_MODULE]
        self._call_hooks = modules._global_forward_pre_hooks
        self._call_hook = self._guarded(self._before_a_call)
        modules._global_module_registration_hooks[_KEY] = self._guarded(self._note_a_child)
        counter.before_a_turn = self._guarded(self._before_a_turn)
        counter.after_a_turn = self._guarded(self._after_a_turn)
        torch.Tensor.backward = BeforeEachCall(torch.Tensor.backward, self._guarded(self._before_a_backward_pass))
        iterator, loader = loaders._BaseDataLoaderIter, loaders.DataLoader
        before_a_batch = self._guarded(lambda: self._each("before_a_batch"))
        iterator.__next__ = AfterEachCall(iterator.__next__, before_a_batch, self._guarded(self._after_a_batch))
        files = sys.modules["torch.serialization"]
        for writer in (files._open_zipfile_writer_file, files._open_zipfile_writer_buffer):
            writer.__enter__ = BeforeEachCall(writer.__enter__, self._guarded(lambda _: self._each("before_a_save")))
        made = self._guarded(self.scene.note_a_loader)  # each DataLoader calls this method as it is made
        loader.check_worker_number_rationality = BeforeEachCall(loader.check_worker_number_rationality, made)
        profiler = sys.modules["torch.autograd.profiler"].profile  # on which torch.profiler's is built
        starts = self._guarded(lambda each: self._each("before_a_profiler_starts", each))
        profiler._prepare_trace = BeforeEachCall(profiler._prepare_trace, starts)
        self.at_the_end = self._guarded(self._at_the_end)  # to be called as the script exits
        os.register_at_fork(after_in_child=self._turn_off)
        os.register_at_fork(after_in_child=self.profiling.in_a_forked_child)

    @property
    def are_on(self) -> bool:
        return bool(self._main)

    def take_observations(self) -> dict[str, list[object]]:
        """Return what the probes have told since the last call, as the fields of `Observations`. Any thread may."""
        found: dict[str, list[object]] = {}
        while self._unsent:
            sort, fields = self._unsent.popleft()
            found.setdefault(sort, []).append(fields)
        return found

    def _tell(self, sort: str, /, **fields: object) -> None:
        self._unsent.append((sort, fields))

    def _turn_off(self) -> None:
        self._main = 0
        self._call_hooks.pop(_KEY, None)

    def _guarded(self, note: Callable[..., object]) -> Callable[..., None]:
        """Return a hook that calls `note`, but only on the main thread, and where torch runs plainly."""
        torch = self._torch

        def hook(*args: object) -> None:
            # Within a graph, torch.compile traces through this function. torch itself may still be being imported.
            if not hasattr(torch, "compiler") or torch.compiler.is_compiling():
                return
            try:
                if get_ident() == self._main and self._runs_plainly():
                    with torch._C.DisableTorchFunction():  # so that no subclass or mode of the script's is called
                        note(*args)
            except Exception as error:
                if is_from_a_signal_handler(error):
                    raise
                self._tell("probe_errors", text=f"all probes are off: {error!r}")
                self._turn_off()

        hide_from_the_compiler(torch, hook)
        return hook

    def _runs_plainly(self) -> bool:
        """Tell whether nothing is tracing or capturing what torch does.

        A copy would become part of a CUDA graph, and asking about an event, as the recorder does, would break it.
        """
        native, cuda = self._torch._C, self._torch.cuda
        is_capturing = self._graphs.is_capturing or (cuda._initialized and cuda.is_current_stream_capturing())
        return not (is_capturing or native._len_torch_dispatch_stack() or native._is_tracing())

    def _use(self, probes: list[Probe]) -> None:
        """List, for each method, the probes that have one of their own. A step has no time for calls in vain."""
        self._probes = probes
        self._having = {name: [each for each in probes if name in vars(type(each))] for name in vars(Probe)}

    def _each(self, method: str, *args: object) -> bool:
        """Call a method of the probes, and return whether any has returned something true."""
        is_any = False
        for probe in self._having[method]:
            try:
                is_any |= bool(getattr(probe, method)(*args))
            except Exception as error:
                if is_from_a_signal_handler(error):
                    raise
                self._tell("probe_errors", text=f"{type(probe).__name__} is off, after {method}: {error!r}")
                self._use([each for each in self._probes if each is not probe])
        return is_any

    def _note_a_child(self, parent: Any, name: str, child: Any) -> None:
        if self.scene.models.note_a_child(parent, name, child):
            self.scene.models.add_a_wrapper(parent, child, self.scene.line())
        elif name == "_orig_mod":  # torch.compile is wrapping a model
            self._call_hooks.pop(_KEY, None)

    def _before_a_turn(self, optimizer: Any, by_deepspeed: bool) -> None:
        if (key := ref(optimizer)) not in self._trainees and len(self._trainees) < _MOST_OPTIMIZERS:
            steps = self.scene.counter.steps
            self._trainees[ref(optimizer, self._trainees.pop)] = Trainee(self._optimizers_so_far, by_deepspeed, steps)
            self._optimizers_so_far += 1
        if trainee := self._trainees.get(key):
            self._each("before_a_turn", optimizer, trainee)

    def _after_a_turn(self, optimizer: Any) -> None:
        self.scene.peeker.hand_over()
        if trainee := self._trainees.get(ref(optimizer)):
            self._each("after_a_turn", optimizer, trainee)
            trainee.turn += 1
        # A global hook makes a compiled module warn, and compile again.
        if self._each("wants_calls") and not _uses_the_compiler():
            self._call_hooks[_KEY], self._calls_left = self._call_hook, _MOST_CALLS
        else:
            self._call_hooks.pop(_KEY, None)

    def _before_a_call(self, module: Any, args: tuple[object, ...]) -> None:
        self._calls_left -= 1
        if self._torch.is_grad_enabled():
            self._each("before_a_call", module, args)
        if self._calls_left <= 0 or not self._each("wants_calls"):
            self._call_hooks.pop(_KEY, None)

    def _before_a_backward_pass(self, loss: Any) -> None:
        self.scene.backward_passes += 1
        self.scene.peeker.hand_over()
        self._each("before_a_backward_pass", loss)

    def _after_a_batch(self, iterator: Any, batch: object) -> None:
        self._each("after_any_batch", iterator)
        if self._torch.is_grad_enabled():
            self._each("after_a_batch", iterator, batch)

    def _at_the_end(self) -> None:
        self._call_hooks.pop(_KEY, None)
        self.scene.peeker.hand_over()
        self._each("at_the_end")


def _uses_the_compiler() -> bool:
    """Tell whether the script has called torch.compile. Merely disabling it for a function leaves None there."""
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(backend is not None for backend in backends.values())
