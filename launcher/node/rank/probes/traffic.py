"""Telling from torch's flight recorder, its log of collectives, whether the ranks exchange parts of a model's work.

Ranks that hold different weights, or that read the same batches, may do so by design: under tensor, pipeline, expert
or sequence parallelism, and under local SGD. All of those exchange large tensors. A script that merely lacks its
wrapper exchanges no more than a loss to log, and at times the results of an evaluation.
"""

from __future__ import annotations

import math
from collections import Counter

from .. import entries, torch_adapter
from .models import Sharding
from .scene import Scene

_SMALL = 16  # elements. A collective of up to this many is taken for metrics
_RECORDED = 2000  # calls that the recorder holds, by default
NOTHING, AVERAGES, OTHER = "nothing", "averages", "other"


class Traffic:
    """What the rank has exchanged from the step at which this was made, apart from what DDP or FSDP does.

    `sort` is NOTHING; AVERAGES, for tensors of the parameters' `sizes`; or OTHER, which includes all that cannot be
    told. `has_buckets` says that a DDP has averaged gradients. Both hold for `steps` steps, as of the last `read`.
    """

    def __init__(self, scene: Scene, sizes: list[int], sharding: Sharding | None) -> None:
        self._scene, self._groups_of_shards = scene, sharding.groups if sharding else []
        self.sort, self.has_buckets, self.steps = NOTHING, False, 0
        self._began, self._counts = scene.counter.steps, torch_adapter.counts()
        self._total, self._small = sum(sizes), min(_SMALL, max([2, *sizes]) - 1)
        self._sizes = {*sizes, self._total}
        self._large_sizes = Counter(size for size in sizes if size > self._small)
        self.averages_in_each_step = False  # it has all-reduced a tensor for each parameter in each of those steps
        self._buckets: set[int] = set()

    @property
    def unread_steps(self) -> int:
        return self._scene.counter.steps - self._began - self.steps

    @property
    def is_about_to_be_overwritten(self) -> bool:
        return sum(torch_adapter.counts().values()) - sum(self._counts.values()) > _RECORDED / 2

    def read(self) -> None:
        """Take in the calls since the last time. A full recorder takes some tens of milliseconds."""
        before, counts, steps = self._counts, torch_adapter.counts(), self.unread_steps
        self._counts, self.steps = counts, self.steps + steps
        torch = self._scene.torch
        # On ROCm, some builds ask RCCL for a dump of each communicator along with the entries.
        recorded = torch_adapter.recorded(ending=False, with_nccl=torch.cuda._initialized and not torch.version.hip)
        calls = [call for each in recorded.values() for call in entries.operations(each)]
        # A send or a receive bears the number of the collective before it.
        calls = [call for call in calls if call.number + (call.peers is not None) > before.get(call.group, 0)]
        begun = sum(count - before.get(name, 0) for name, count in counts.items())
        # gloo counts its sends and receives, but does not record them. Or the recorder is off, or has run over.
        if begun > len(calls) or any(call.peers is not None for call in calls):
            self.sort = OTHER
        elif self.sort != OTHER:
            self._judge(self._without_the_wrappers_own(calls), steps)

    def _without_the_wrappers_own(self, calls: list[entries.Operation]) -> list[entries.Operation]:
        wrappers = self._scene.models.wrappers()
        self._buckets.update(size for wrapper, _ in wrappers for size in wrapper.bucket_sizes())
        of_shards = {name for name, ranks in torch_adapter.members().items() if list(ranks) in self._groups_of_shards}
        rest = []
        for call in calls:
            name, size = _plain_name(call), call.elements
            if name == "allreduce" and size in self._buckets:
                self.has_buckets = True
            elif not (call.group in of_shards and "alltoall" not in name) and not (
                # DDP broadcasts the model's buffers before each forward pass.
                wrappers and name == "broadcast" and size not in self._sizes
            ):
                rest.append(call)
        return rest

    def _judge(self, calls: list[entries.Operation], steps: int) -> None:
        large = [call for call in calls if self._is_large(call)]
        unlike = [call for call in large if call.elements not in self._sizes]
        # Gathering the results of an evaluation can add up to as much as a small model, but is not done in each step.
        reduced = sum(call.elements for call in unlike if "gather" not in _plain_name(call) or _holds_objects(call))
        if len(unlike) >= math.ceil(max(steps, 2) / 2) or reduced >= self._total / 2:
            self.sort = OTHER
        elif len(large) > len(unlike):
            self.sort, counts = AVERAGES, Counter(call.elements for call in large if _plain_name(call) == "allreduce")
            # With parameters of one size only, these could as well be the activations of tensor parallelism.
            are_all = all(counts[size] >= number * max(steps - 1, 2) for size, number in self._large_sizes.items())
            self.averages_in_each_step = are_all and len(self._large_sizes) > 1

    def _is_large(self, call: entries.Operation) -> bool:
        if _holds_objects(call):
            return call.elements >= max(self._total, 1024)  # it may be a pickled or a compressed model
        return call.elements > self._small and any(word in call.dtype for word in ("Float", "Half", "Double"))


def _holds_objects(call: entries.Operation) -> bool:
    return call.dtype in ("Byte", "Char")


def _plain_name(call: entries.Operation) -> str:
    return call.name.replace("_", "")
