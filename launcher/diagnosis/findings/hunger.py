"""The finding `waits-for-data`, for a job in which most ranks' batches come too slowly.

Ranks keep in step, so the job loses what its hungriest rank waits. That is put down to the data only as far as the
typical rank would have to wait too: because it does, or because its workers are too busy for shorter steps. What is
left is a matter of a slow rank, for slowness.py.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from statistics import mean, median_low
from typing import NamedTuple

from ...node.wire.progress import Hunger, Loading
from ...results import Finding
from ...text.words import plural, show_duration
from .. import kinds
from ..stacks import name_ranks

# Shares of the time: the least loss, the least in each quarter of the period, and the least wait if a GPU may hide it.
LEAST_LOSS, _LEAST_IN_EACH_QUARTER, _LEAST_UNMEASURED = 0.2, 0.1, 0.5
_BUSY_WORKERS = 0.6
_MOST_WORKERS = 16  # that are advised for a rank


class Starving(NamedTuple):
    loss: float  # the share of the job's time
    ranks: list[int]  # those whose batches come too slowly
    host: str  # that of the rank which waits most
    hunger: Hunger  # that host's


def starving(hungers: Mapping[str, Hunger], world: int) -> Starving | None:
    """Judge the hosts' latest figures. The ranks of a host that has sent none are well fed."""
    if not hungers:
        return None
    host, hungriest = max(hungers.items(), key=lambda each: max(each[1].waits))
    quarters = [max(shares) for shares in zip(*(each.longest_waits for each in hungers.values()), strict=False)]
    if (wait := max(hungriest.waits)) < LEAST_LOSS or min(quarters) < _LEAST_IN_EACH_QUARTER:
        return None
    # Without the wait, a step would take 1 - wait of its time. What a rank's workers need beyond that, it would wait.
    needs = {
        rank: max(own_wait, busy - (1 - wait))
        for each in hungers.values()
        for rank, own_wait, busy in zip(each.ranks, each.waits, each.workers_busy, strict=False)
    }
    loss = min(wait, median_low([*needs.values(), *[0.0] * (world - len(needs))]))
    if loss < (LEAST_LOSS if hungriest.loading.is_measured else _LEAST_UNMEASURED):
        return None
    return Starving(loss, sorted(rank for rank, need in needs.items() if need >= loss / 2), host, hungriest)


def finding(found: Starving, world: int) -> Finding:
    loading = found.hunger.loading
    at = (loading.worker_at if _workers_are_busy(found.hunger) else loading.loader_at) or loading.at
    who = name_ranks(found.ranks) if len(found.ranks) < world else "all ranks" if world > 1 else "the rank"
    waits = "waits" if len(found.ranks) == 1 else "wait"
    where = f", mostly at {at}" + (" in the DataLoader's workers" if at == loading.worker_at else "")
    where = where if _workers_are_busy(found.hunger) else f", while the workers of the DataLoader at {at} start"
    loses = f"the job loses about {found.loss:.0%} of its time to that"
    if not loading.is_measured:
        loses = f"that takes about {found.loss:.0%} of the time, of which the GPU may hide a part"
    summary = f"{who} {waits} for data{where}: {loses}"
    evidence, advice = _evidence(found), _advice(found.hunger, at)
    return Finding(kinds.WAITS_FOR_DATA.name, summary, found.ranks, None, at, evidence, advice, loading.is_measured)


def _workers_busy(hunger: Hunger) -> float:
    return max(zip(hunger.waits, hunger.workers_busy, strict=False))[1]


def _workers_are_busy(hunger: Hunger) -> bool:
    return _workers_busy(hunger) >= _BUSY_WORKERS or not hunger.loading.pass_seconds


def _evidence(found: Starving) -> list[str]:
    hunger, loading, lines = found.hunger, found.hunger.loading, []
    restarts = [f"the workers start anew with each epoch, about every {show_duration(loading.pass_seconds or 0)}"]
    if not _workers_are_busy(hunger):
        return restarts
    if loading.workers == 0:
        lines.append("the DataLoader has no workers, so a rank makes each batch between two steps")
    elif loading.workers and loading.working:
        some = f", and only {loading.working} with work" if loading.working < loading.workers else ""
        busy = f"busy for {_workers_busy(hunger):.0%} of the time"
        lines.append(f"a rank has {plural(loading.workers, 'worker')}{some}, {busy}")
    if loading.cpu_share is not None and (loading.working or not loading.workers):
        lines.append(f"making a batch is on a CPU for {min(loading.cpu_share, 1):.0%} of its time")
    if loading.pass_seconds:
        lines += restarts
    if mean(hunger.waits) < 0.75 * found.loss:
        lines.append("some ranks wait for the others instead, but their own workers are as slow")
    return [*lines, f"{hunger.free_cores:.1f} of the job's {hunger.cores:g} cores on {found.host} are free"]


def _advice(hunger: Hunger, at: str) -> list[str]:
    loading = hunger.loading
    if loading.workers is None:
        return ["Make the batches ahead of the steps and in several processes, as a DataLoader with num_workers does."]
    lasting = [f"Set {_setting(loading, 'persistent_workers', True)}."] if loading.pass_seconds else []
    if loading.workers and not _workers_are_busy(hunger):
        return lasting
    if 0 < loading.working < loading.workers:
        return ["Give every worker a part of the data: an IterableDataset needs at least as many shards as workers."]
    if loading.workers and _workers_busy(hunger) < _BUSY_WORKERS:
        more = _setting(loading, "prefetch_factor", 8)
        return [f"The workers keep up on average. Set {more} to bridge slow batches, or make the batches smaller."]
    return [*_on_the_number_of_workers(hunger, at), *lasting]


def _on_the_number_of_workers(hunger: Hunger, at: str) -> list[str]:
    loading, wait = hunger.loading, max(hunger.waits)
    workers, cpu_share = loading.workers or 0, loading.cpu_share or 0
    # How many workers would make a batch in the time that the rest of a step takes, with a fifth to spare.
    wanted = math.ceil(1.2 * (workers * _workers_busy(hunger) or wait) / max(1 - wait, 0.01))
    wanted = min(max(wanted, workers + 1, 2), max(_MOST_WORKERS, 2 * workers))
    # Where no core is free, work that needs one is off the CPU for much of its time too.
    if cpu_share < (0.5 if hunger.free_cores >= 0.5 else 0.1):
        return [
            f"Set {_setting(loading, 'num_workers', wanted)}. They mostly wait, so they need few cores.",
            f"If {at} reads from a far disk, copy the data to a local one first, as with --prepare.",
        ]
    # Each rank may have its share of the free cores, and a core that it leaves while it waits is among those.
    room = workers + int(hunger.free_cores / len(hunger.ranks) + 0.25)
    cheaper = f"Make {at} cheaper, or do that work once, as with --prepare. Or give the job more cores."
    if room <= workers:
        return [f"More workers would not help, since no core is free for them. {cheaper}"]
    return [f"Set {_setting(loading, 'num_workers', min(wanted, room))}.", *[cheaper] * (room < wanted / 1.2)]


def _setting(loading: Loading, name: str, value: object) -> str:
    """Word one of a DataLoader's settings, as and where this script would give it."""
    if loading.framework == "trainer":
        return f"dataloader_{name}={value} in TrainingArguments"
    return f"{name}={value} for the DataLoader" + (f" at {loading.loader_at}" if loading.loader_at else "")
