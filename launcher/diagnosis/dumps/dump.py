"""What one rank's dump says, in the few figures that are kept of it.

A dump has `pg_config`, with each group's ranks by its name; `pg_status`, with the numbers of each group's last enqueued
and completed call, by an id that is local to the rank; and `entries`, which node/rank/entries.py reads. Some tools dump
only the entries that are still open. The format is that of `dump` in torch's c10d/FlightRecorderDetail.hpp.
"""

from __future__ import annotations

import itertools
import json
import math
from typing import Any, NamedTuple

from ...node.rank import entries
from ...node.rank.entries import Operation
from ...node.wire.progress import Trace
from ...node.wire.records import load
from ..gpu_signs import needs_every_rank

_MOST_RANKS = 1 << 20


class Settled(NamedTuple):
    """A rank's last complete collective in a group, of those that need every rank. Times are on its host's clock."""

    number: int
    begun_at: float
    completed_at: float  # infinite if the dump does not say


class Dump(NamedTuple):
    """One rank's dump. In its trace, a group of which it has no entry has -1 for `reached`."""

    path: str
    written_at: float
    world: int  # how many ranks its job had, or 0 if it does not say
    last_call_at: float  # on its host's clock, or 0 without any entry
    due_at: float | None  # when its oldest open call was to time out
    trace: Trace
    idle_at: dict[str, int]  # the last number in `pg_status` of each group without entries, by the group's key
    settled: dict[str, Settled]  # by the group's key
    rank: int = -1  # these two come from its name
    prefix: str = ""  # its path up to the rank


def summed_up(data: dict[str, Any], path: str, written_at: float) -> Dump:
    """Return what is kept of a dump. Data of another shape raises whatever it may."""
    recorded = data.get("entries", [])
    config = {str(name): each for name, each in data.get("pg_config", {}).items() if name}  # gloo's has no name
    members = {name: [int(each) for each in json.loads(group["ranks"])] for name, group in config.items()}
    if any(not 0 <= each < _MOST_RANKS for ranks in members.values() for each in ranks):
        raise ValueError("no job has such ranks")
    status = _status_by_name(data.get("pg_status", {}), list(config), recorded)
    found = entries.operations(recorded)
    ids = [entry.get("record_id", 0) for entry in recorded]
    if not any(entry["retired"] for entry in recorded):
        _close_the_parts_of_finished_batches(found, status, {a for a, b in itertools.pairwise(ids) if b > a + 1})
    is_gloo = any(entry["profiling_name"].startswith("gloo:") for entry in recorded[-1:])
    latest = {each.group: each for each in found}
    states = {} if is_gloo else entries.states(found, members)
    keys = {name: entries.key_of(name, members.get(name, []), "nccl") for name in {*config, *latest}}
    groups, idle_at = [], {}
    for name, key in keys.items():
        label = latest[name].entry["process_group"][1] if name in latest else config[name].get("desc", "")
        reached = latest[name].number if name in latest else -1
        state = states.get(name, {} if is_gloo else {"is_open": False})
        groups.append({"name": key, "label": label, "members": members.get(name, []), "reached": reached, **state})
        if name not in latest and name in status:
            enqueued, completed = status[name]
            if enqueued == completed:
                idle_at[key] = completed
            elif not recorded:  # a dump of the status alone
                groups[-1] |= {"is_open": True, "reached": enqueued, "completed": max(completed, 0)}
    parts = {"groups": groups, "calls": entries.calls(found, keys), "on_a_gpu": not is_gloo}
    trace = load(Trace, parts | {"gpu_is_before_its_calls": entries.is_before_its_calls(found)})
    open_ones = (each.entry for each in found if each.is_open)
    due_at = next((each["time_created_ns"] / 1e9 + each.get("timeout_ms", 0) / 1e3 for each in open_ones), None)
    last_call_at = max((entry["time_created_ns"] / 1e9 for entry in recorded), default=0)
    settled = {
        keys[each.group]: Settled(
            each.number,
            each.entry["time_created_ns"] / 1e9,
            (each.entry.get("time_discovered_completed_ns") or math.inf) / 1e9,
        )
        for each in found
        if not each.is_open and needs_every_rank(each.name)
    }
    return Dump(path, written_at, len(members.get("0", ())), last_call_at, due_at, trace, idle_at, settled)


def _status_by_name(status: dict[str, Any], names: list[str], recorded: list[Any]) -> dict[str, tuple[int, int]]:
    """Return the numbers of each group's last enqueued and completed call, as far as its id can be matched to its name.

    An entry has both. Otherwise they are matched by their order, since both count up as groups are made.
    """
    ids = {str(entry["process_group"][0]): str(entry["pg_id"]) for entry in recorded}
    if len(names) == len(status) and all(name.isdigit() for name in names):
        in_order = dict(zip(sorted(names, key=int), sorted(status, key=int), strict=True))
        if ids.items() <= in_order.items():
            ids = in_order
    ids = {"0": "0"} | ids
    return {
        name: (int(status[each]["last_enqueued_collective"]), int(status[each]["last_completed_collective"]))
        for name, each in ids.items()
        if each in status
    }


def _close_the_parts_of_finished_batches(
    found: list[Operation], status: dict[str, tuple[int, int]], before_gaps: set[int]
) -> None:
    """Mend a dump of open entries alone. It keeps the parts of each batch, though the entry that closed it is gone.

    Such a part cannot be told from a single call. It is taken for finished if nothing is open in its group, or if it
    could be a part and the rank has completed a later call.
    """
    last_gap = max(before_gaps, default=-1)
    last_in = {each.group: each for each in found}
    for each in found:
        enqueued, completed = status.get(each.group, (1, 0))
        may_be_a_part = (each.peers is not None and not each.name.endswith("coalesced")) or each.name.endswith("_oop")
        is_overtaken = each.entry.get("record_id", 0) <= last_gap and each is not last_in[each.group]
        if may_be_a_part and (enqueued == completed or is_overtaken):
            each.is_open = False
