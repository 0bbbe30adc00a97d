"""Building a rank's *trace*: its latest collectives, and how far it has got in each process group.

It runs inside the rank when the agent asks, and reads torch's flight recorder. The controller compares the ranks'
traces to find one that is behind, or that called another collective. The shape is that of `Trace` in wire/progress.py.
"""

from __future__ import annotations

import sys

from . import places, torch_adapter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# How many calls to keep before and after the first incomplete one. The latest calls would not do, since with NCCL the
# CPU may be far ahead of the GPU.
_BEFORE, _AFTER = 40, 20
_MOST_GROUPS, _MOST_MEMBERS = 64, 1024


def trace(members: dict[str, dict[int, int]], ending: bool) -> str:
    """Return the trace as JSON, or "" if there is nothing to tell.

    `members` has each group's ranks, by its name. `ending` says that the rank is about to be stopped.
    """
    counts, on_gloo = torch_adapter.counts(), torch_adapter.on_gloo_alone()
    groups: dict[str, dict[str, object]] = {}
    calls: list[dict[str, object]] = []

    def note(name: str, recorder: str, reached: int, label: str = "") -> str:
        """Record how far the rank has got in a group, and return the group's key.

        The name alone is no key: disjoint groups may share one, and a group with two backends counts its calls in each.
        """
        ranks = members.get(name, {})
        key = f"{name}/{0 if name == '0' else min(ranks, default='')}/{recorder}"
        listed = list(ranks) if len(ranks) < _MOST_MEMBERS else []
        groups[key] = {"name": key, "label": label, "members": listed, "reached": reached}
        return key

    for name, count in counts.items():
        if name not in on_gloo and torch_adapter.uses_a_gpu():
            note(name, "nccl", count)
        # Under gloo, the count includes sends and receives. So unless it is 0, only the recorder's entries tell how far
        # the rank has got, and the group's last entry may have been overwritten.
        elif not count:
            note(name, "gloo", 0)
    for recorder, recorded in torch_adapter.recorded(ending).items():
        entries = _of_the_present_groups([entry for entry in recorded if not entry.get("is_p2p")], counts)
        latest = {entry["process_group"][0]: entry for entry in entries}
        keys = {
            name: note(name, recorder, entry["collective_seq_id"], entry["process_group"][1])
            for name, entry in latest.items()
        }
        first_incomplete = next((place for place, entry in enumerate(entries) if not entry["retired"]), len(entries))
        around = entries[max(first_incomplete - _BEFORE, 0) : first_incomplete + _AFTER]
        calls += [_call(entry, keys[entry["process_group"][0]]) for entry in around]
    result = {"groups": list(groups.values())[-_MOST_GROUPS:], "calls": calls}
    return str(sys.modules["json"].dumps(result)) if any(group["reached"] for group in groups.values()) else ""


def _of_the_present_groups(entries: list[dict[str, Any]], counts: dict[str, int]) -> list[dict[str, Any]]:
    """Drop the entries of groups that are gone. After destroy_process_group(), their names are used again."""
    latest = {entry["process_group"][0]: entry["pg_id"] for entry in entries}
    unused = {name for name, count in counts.items() if not count}
    return [
        entry
        for entry in entries
        if latest[entry["process_group"][0]] == entry["pg_id"] and entry["process_group"][0] not in unused
    ]


def _call(entry: dict[str, Any], group: str) -> dict[str, object]:
    users_frames = (frame for frame in entry.get("frames", ()) if places.is_users(frame["filename"]))
    return {
        "group": group,
        "number": entry["collective_seq_id"],
        "operation": entry["profiling_name"].rpartition(":")[2],
        "size": sum(map(_elements, entry["input_sizes"])),
        "dtype": "".join(entry.get("input_dtypes", ())[:1]),
        "complete": bool(entry["retired"]),
        "at": next((places.describe(frame["filename"], frame["line"], frame["name"]) for frame in users_frames), ""),
    }


def _elements(shape: list[int]) -> int:
    count = 1
    for length in shape:
        count *= length
    return count
