"""Building a rank's *trace*: its latest collectives, and how far it has got in each process group.

It runs inside the rank when the agent asks, and reads torch's flight recorder. The controller compares the ranks'
traces to find one that holds up the others, or that called another collective. The shape is that of `Trace` in
wire/progress.py.
"""

from __future__ import annotations

import sys
from time import sleep

from . import entries, torch_adapter
from .gpu_probe import GpuProbe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_GROUPS, _MOST_MEMBERS = 64, 1024
_STILLNESS_SECONDS = 0.25  # two rounds of NCCL's watchdog


def trace(members: dict[str, dict[int, int]], ending: bool) -> str:
    """Return the trace as JSON, or "" if there is nothing to tell.

    `members` has each group's ranks, by its name. `ending` says that the attempt has failed. Only then is the GPU
    asked anything, since that could disturb a job which is going on.
    """
    counts, on_gloo, on_a_gpu = torch_adapter.counts(), torch_adapter.on_gloo_alone(), torch_adapter.uses_a_gpu()
    ranks = {name: list(each) for name, each in members.items()}
    groups: dict[str, dict[str, Any]] = {}

    def note(name: str, recorder: str, **fields: object) -> str:
        """Record what is known of a group, and return its key."""
        known = ranks.get(name, [])
        key = entries.key_of(name, known, recorder)
        listed = known if len(known) < _MOST_MEMBERS else []
        groups.setdefault(key, {"name": key, "label": "", "members": listed, "reached": 0}).update(fields)
        return key

    status = torch_adapter.nccl_status() if on_a_gpu else {}
    labels = torch_adapter.labels()
    for name, count in counts.items():
        if name not in on_gloo and on_a_gpu:
            note(name, "nccl", reached=count, label=labels.get(name, ""), **_by_status(status.get(name), count))
        # Under gloo, the count includes sends and receives. So unless it is 0, only the recorder's entries tell how far
        # the rank has got, and the group's last entry may have been overwritten.
        elif not count:
            note(name, "gloo")
    result: dict[str, Any] = {"calls": [], "on_a_gpu": on_a_gpu, "gpu_is_before_its_calls": _has_started_none(status)}
    if ending and on_a_gpu:
        result["gpu_answers"], result["gpu_error"] = GpuProbe(torch_adapter.own_gpu()).run()
    # After an error on the GPU, torch would log it again for each open entry, and so bury the rank's last words.
    recorded = torch_adapter.recorded(ending, with_nccl=ending and not result.get("gpu_error"))
    for recorder, its_entries in recorded.items():
        knows_the_open = not (recorder == "nccl" and torch_adapter.nccl_has_no_watchdog())
        found = entries.operations(_of_the_present_groups(its_entries, counts))
        latest = {each.group: each for each in found}
        keys = {name: note(name, recorder, label=each.entry["process_group"][1]) for name, each in latest.items()}
        for name, each in latest.items():  # a rank that is building a communicator has counted a call with no entry
            groups[keys[name]]["reached"] = max(each.number, groups[keys[name]]["reached"])
        if recorder == "nccl" and found and knows_the_open:
            for name, state in entries.states(found, ranks).items():
                note(name, recorder, **state)
            result["gpu_is_before_its_calls"] = entries.is_before_its_calls(found)
        result["calls"] += entries.calls(found, keys, knows_the_open)
    if ending and any(enqueued != completed for enqueued, _, completed in status.values()):
        sleep(_STILLNESS_SECONDS)  # a late rank may arrive just now, and the ranks' traces would then not fit together
    result["is_moving"] = bool(ending and status) and torch_adapter.nccl_status() != status
    # Of too many groups, those with open calls are kept.
    result["groups"] = sorted(groups.values(), key=lambda group: bool(group.get("is_open")))[-_MOST_GROUPS:]
    has_news = on_a_gpu or any(group["reached"] for group in groups.values())
    return str(sys.modules["json"].dumps(result)) if has_news else ""


def _by_status(status: tuple[int, int, int] | None, count: int) -> dict[str, object]:
    """Return what the watchdog's numbers say of a group. A send or a receive overwrites them with its own count."""
    if status is None:
        return {}
    enqueued, _, completed = status
    counts_collectives = enqueued in (count, -1) and completed <= count
    return {"is_open": enqueued != completed, "completed": max(completed, 0) if counts_collectives else -1}


def _has_started_none(status: dict[str, tuple[int, int, int]]) -> bool:
    """Tell whether calls are open and the GPU has started none, which only TORCH_NCCL_ENABLE_TIMING shows."""
    waiting = [(enqueued, started, done) for enqueued, started, done in status.values() if enqueued != done]
    return bool(waiting) and all(0 < started == done < enqueued for enqueued, started, done in waiting)


def _of_the_present_groups(recorded: list[dict[str, Any]], counts: dict[str, int]) -> list[dict[str, Any]]:
    """Drop the entries of groups that are gone. After destroy_process_group(), their names are used again."""
    latest = {entry["process_group"][0]: entry["pg_id"] for entry in recorded}
    # A group that has counted nothing may have made sends and receives all the same, but no collective.
    unused = {name for name, count in counts.items() if not count}
    return [
        entry
        for entry in recorded
        if latest[entry["process_group"][0]] == entry["pg_id"]
        and not (entry["process_group"][0] in unused and entry["collective_seq_id"])
    ]
