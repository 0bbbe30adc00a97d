"""The findings `same-batches` and `same-order`, for data that is repeated between ranks, workers or epochs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from ...node.wire.observations import Batches, RepeatingWorkers, SameOrder
from ...results import Finding
from ...text.words import plural
from .. import kinds
from ..stacks import name_ranks

_BY_FRAMEWORK = {
    "trainer": "If you override get_train_dataloader, return self.accelerator.prepare(loader).",
    "accelerate": "Iterate over what accelerate returns: loader = accelerator.prepare(loader).",
    "lightning": "Leave the Trainer's use_distributed_sampler on, or give the DataLoader a DistributedSampler.",
    "fabric": "Iterate over what Fabric returns: loader = fabric.setup_dataloaders(loader).",
}
_BY_SOURCE = {
    "none": "Give each rank its own part of the data, by dist.get_rank(), or draw batches with seed + rank.",
    "stream": "Have the IterableDataset yield only this rank's share, by dist.get_rank() or split_dataset_by_node.",
    "blind sampler": "Give the DataLoader sampler=DistributedSampler(dataset), and call its set_epoch() in each epoch.",
    "weighted sampler": "Give the sampler a generator of this rank's own: torch.Generator().manual_seed(seed + rank).",
    "own sampler": "Give the sampler this rank's number in the whole job, dist.get_rank(), and the whole world size.",
}


def _batches_and_losses(entry: Batches) -> Sequence[object]:
    """A loader's batches alone are not enough, since each rank may take a slice of them, and all-reduce its loss."""
    return [(entry.batches, entry.fed, entry.losses)] if entry.batches and entry.losses else []


def _fed_without_a_loader(entry: Batches) -> Sequence[object]:
    return [(entry.fed, entry.losses)] if entry.fed and entry.losses and entry.source == "none" else []


def _batches_as_fed(entry: Batches) -> Sequence[object]:
    """Losses that differ without dropout show that each rank makes its own use of a batch, as by sampling answers."""
    return [(entry.batches, entry.fed)] if entry.batches and entry.fed and entry.has_dropout else []


def _batches_before_a_change(entry: Batches) -> Sequence[object]:
    return [entry.batches] if entry.batches and entry.is_fed_whole else []


def _samples_before_augmenting(entry: Batches) -> Sequence[object]:
    return entry.samples if entry.is_fed_whole else []


# The ways to know, the surest first. Each gives keys, and ranks that share one have the same data. All but the first
# make that only likely, and have a line of evidence.
_WAYS = {
    _batches_and_losses: "",
    _fed_without_a_loader: "the main thread reads no DataLoader, and they have the same inputs and losses",
    _batches_as_fed: "their models get the same inputs. Their losses differ, as dropout makes them",
    _batches_before_a_change: "their DataLoaders yield the same, and each rank then only alters it",
    _samples_before_augmenting: "they have the same dataset, order and labels, and only augment differently",
}


def between_ranks(entries: Sequence[Batches]) -> Finding | None:
    """Compare the data of all ranks of one data-parallel group."""
    fed = Counter(each.fed for each in entries for _ in each.ranks if each.fed)
    for keys_of, evidence in _WAYS.items():
        by_key: dict[object, set[int]] = defaultdict(set)
        for each in entries:
            # The last ways are for inputs that differ. Equal ones have been judged by the first.
            is_judged = keys_of in (_batches_before_a_change, _samples_before_augmenting) and fed[each.fed] > 1
            for key in () if is_judged else keys_of(each):
                by_key[key].update(each.ranks)
        if groups := sorted({tuple(sorted(ranks)) for ranks in by_key.values() if len(ranks) > 1}):
            return _of_ranks(entries[0], groups, evidence)
    return None


def _of_ranks(entry: Batches, groups: list[tuple[int, ...]], evidence: str) -> Finding:
    ranks, is_sure = sorted({rank for each in groups for rank in each}), not evidence
    summary = f"{name_ranks(groups[0])} {'' if is_sure else 'likely '}train on the same batches"
    summary += f", and so on in {plural(len(groups), 'set')} of ranks" if groups[1:] else ""
    distinct = entry.group_size - len(ranks) + len(groups)
    summary += f", so {entry.group_size} ranks do the work of {distinct}"
    by_framework = entry.source != "none" and (entry.source != "stream" or entry.framework in ("trainer", "accelerate"))
    fix = _BY_FRAMEWORK.get(entry.framework if by_framework else "", _BY_SOURCE[entry.source])
    lines = [evidence] if evidence else []
    return Finding(kinds.SAME_BATCHES.name, summary, ranks, entry.step, entry.at, lines, [fix], is_sure)


def between_workers(entries: Sequence[RepeatingWorkers]) -> Finding:
    first, ranks = entries[0], sorted(rank for each in entries for rank in each.ranks)
    summary = f"the {first.workers} workers of a DataLoader yield the same batches, in {name_ranks(ranks)}"
    advice = [
        "Each worker runs a copy of the dataset. Have it yield only that worker's share, by get_worker_info().",
        "If it draws random samples, seed its generator in the worker, from get_worker_info().seed.",
    ]
    return Finding(kinds.SAME_BATCHES.name, summary, ranks, first.step, first.at, [], advice, measured=True)


def between_epochs(entries: Sequence[SameOrder]) -> Finding:
    first, ranks = entries[0], sorted(rank for each in entries for rank in each.ranks)
    summary = f"the epoch from step {first.step} on has the order of the first"
    if first.lacks_set_epoch:
        summary += f": its {first.sampler} shuffles by an epoch that has not changed"
        sampler = "loader.data_sampler" if first.framework == "deepspeed" else "sampler"
        fix = f"Call {sampler}.set_epoch(epoch) before each pass over the DataLoader."
    else:
        summary += f", although its {first.sampler} shuffles"
        fix = (
            "Seed once, before the first epoch, or with seed + epoch. If the sampler has set_epoch(), call it in each."
        )
    return Finding(kinds.SAME_ORDER.name, summary, ranks, first.step, first.at, [], [fix], measured=True)
