"""The probe behind `same-order`, and `same-batches` between workers: it follows each *pass* over a DataLoader.

It digests the first batches of a dataset's first passes, and compares them within the rank. Only a pass that goes on
across optimizer steps counts as training.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from .. import places, variables
from . import data
from .peeks import Pieces, digest
from .scene import Probe, Scene, Trainee

_PASSES, _BATCHES = 3, 4  # that are compared for their order
_ROUNDS = 3  # in which the first two workers are compared
_LEAST_SAMPLES = 16  # with fewer, a shuffle may repeat itself by chance
_MOST_DATASETS = 16


class _Pass:
    """One pass. `batches` has the digests of each leaf, for those batches that are looked at, by their place."""

    def __init__(self, iterator: Any, number: int, first_step: int) -> None:
        self.iterator_id, self.number, self.first_step = id(iterator), number, first_step
        self.length, self.yielded, self.is_training = data.length_of_a_pass(iterator), 0, False
        self.batches: dict[int, list[str]] = {}
        samplers = data.samplers_of(iterator)
        self.shuffles = any(map(_shuffles, samplers))
        self.sampler = type(samplers[-1]).__name__
        self.epoch = _epoch_of_torchs_sampler(samplers[-1])
        # A script's own sampler may repeat batches on purpose, as GRPO's does.
        compares = not number and (data.is_a_stream(iterator) or all(map(data.is_torchs, samplers)))
        self.workers = iterator._num_workers if compares and iterator._num_workers > 1 else 0
        self.pairs = [(first, first + 1) for first in range(0, _ROUNDS * self.workers, self.workers or 1)]

    def wants(self, place: int) -> bool:
        return (self.shuffles and place < _BATCHES) or any(place in pair for pair in self.pairs)

    def repeats(self, first: _Pass) -> bool:
        """Tell whether it begins as the first pass did. Where the sampler is known to, the labels are enough."""
        own, theirs = ([each.batches.get(place) or [] for place in range(_BATCHES)] for each in (self, first))
        if self.epoch is not None and self.epoch == first.epoch:
            return any(a == b and len(set(a)) > 2 for a, b in zip(zip(*own), zip(*theirs)))
        return own == theirs and len(set(map(tuple, own))) == _BATCHES


class PassProbe(Probe):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._passes: dict[int, list[_Pass]] = {}  # by the id of the dataset
        self._has_told: set[str] = set()
        self._first: _Pass | None = None  # the first that has turned out to be training

    def before_a_turn(self, optimizer: Any, trainee: Trainee) -> None:
        """Begin afresh with a new optimizer, as for the next fold or trial, which rightly starts at the first epoch."""
        if trainee.turn == 1:
            self._passes = {key: passes[-1:] for key, passes in self._passes.items() if not passes[-1].is_training}

    def after_a_batch(self, iterator: Any, batch: object) -> None:
        scene, place, key = self.scene, iterator._num_yielded - 1, id(iterator._dataset)
        if not place:
            if key not in self._passes and len(self._passes) >= _MOST_DATASETS:
                del self._passes[next(iter(self._passes))]
            earlier = [each for each in self._passes.get(key, ()) if each.is_training][:_PASSES]
            self._passes[key] = [*earlier, _Pass(iterator, len(earlier), scene.counter.steps)]
        if not (passes := self._passes.get(key)) or (current := passes[-1]).iterator_id != id(iterator):
            return
        current.yielded = place + 1
        has_begun_to_train = not current.is_training and scene.counter.steps > current.first_step
        current.is_training |= has_begun_to_train
        self._first = self._first or (current if current.is_training else None)
        if current is self._first or not place:
            is_unfinished = current is self._first and current.length and current.yielded < current.length
            scene.first_epoch = current.yielded / current.length if is_unfinished and current.length else None
        is_wanted = current.number < _PASSES and current.wants(place)
        if is_wanted or (has_begun_to_train and current.number < _PASSES):
            fields = {"at": scene.line_of_the_loader(iterator), "framework": scene.framework()}
            hear = functools.partial(self._hear, list(passes), place, fields, _is_long(iterator))
            scene.peeker.peek(data.leaves(batch) if is_wanted else [], data.ELEMENTS, hear)

    def _hear(self, passes: list[_Pass], place: int, fields: dict[str, str], is_long: bool, pieces: Pieces) -> None:
        first, current = passes[0], passes[-1]
        if pieces:
            current.batches[place] = [digest([each]) for each in pieces]
        if not current.is_training:
            return
        step = self.scene.in_the_run(current.first_step + 1)
        pairs = [[current.batches.get(place) for place in pair] for pair in current.pairs]
        if all(a and a == b for a, b in pairs) and len({str(a) for a, _ in pairs}) == _ROUNDS:
            self._tell("repeating_workers", step=step, workers=current.workers, **fields)
        # A first pass that was broken off may have been a warm-up, so it then takes a third.
        is_enough = len(passes) >= (2 if first.yielded >= (first.length or 0) else 3)
        if is_enough and is_long and current.shuffles and all(each.repeats(first) for each in passes[1:]):
            is_the_epoch = current.epoch is not None
            self._tell("same_order", step=step, sampler=current.sampler, lacks_set_epoch=is_the_epoch, **fields)

    def _tell(self, sort: str, **fields: object) -> None:
        if sort not in self._has_told:
            self._has_told.add(sort)
            self.scene.tell(sort, **fields)


def _shuffles(sampler: object) -> bool:
    random, known = sys.modules["torch"].utils.data.RandomSampler, variables.attributes(sampler)
    # A sampler of the script's own has no use for an epoch but to shuffle. One whose epoch is set may not, by design.
    has_an_unused_epoch = vars(type(sampler)).keys() >= {"set_epoch", "__iter__"} and not known.get("epoch")
    by_default = variables.is_a(sampler, random) or (has_an_unused_epoch and _is_the_scripts(sampler))
    return known.get("shuffle", by_default) is True


def _is_the_scripts(sampler: Any) -> bool:
    return places.is_users(getattr(getattr(type(sampler).__iter__, "__code__", None), "co_filename", "<"))


def _epoch_of_torchs_sampler(sampler: Any) -> tuple[int, int] | None:
    """Return the seed and the epoch from which torch's DistributedSampler shuffles, or None for any other sampler."""
    torchs = sys.modules["torch"].utils.data.DistributedSampler
    return (sampler.seed, sampler.epoch) if getattr(type(sampler), "__iter__", None) is torchs.__iter__ else None


def _is_long(iterator: Any) -> bool:
    size = variables.attributes(iterator._index_sampler).get("batch_size")
    return (data.length_of_a_pass(iterator) or _LEAST_SAMPLES) * (size if type(size) is int else 1) >= _LEAST_SAMPLES
