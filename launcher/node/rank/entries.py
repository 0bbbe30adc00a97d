"""Turning the entries of torch's flight recorder, its log of recent collectives, into the parts of a `Trace`.

A live rank (traces.py) and `launch explain`, for the dumps that torch writes at a time-out, both come here. The shapes
are those of wire/progress.py. The entries are made by `initWork`, `collective` and `pointToPoint` in torch's
ProcessGroupNCCL.cpp, and have these traps:

- Each part of a batch, such as `batch_isend_irecv` or an uneven `all_gather`, gets an entry that is never retired. One
  more entry closes the batch, and only that one tells how it went.
- A send, a receive and the entry that closes a batch of them all bear the number of the previous collective.
- With TORCH_NCCL_BLOCKING_WAIT there is no watchdog, so no entry is ever retired, and all look open.
"""

from __future__ import annotations

from . import places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Entry = dict[str, Any]

# How many collectives to keep before and after the first open one. The latest would not do, since with NCCL the CPU may
# be far ahead of the GPU.
_BEFORE, _AFTER = 40, 20
_MOST_AHEAD = 1024  # where it is not known which are open: the CPU can enqueue about this many before it has to wait


class Operation:
    """One collective, one send or receive, or one batch of those.

    `peers` is None for a collective. Otherwise it holds the ranks at the other end, as the group numbers them.
    """

    def __init__(self, entry: Entry) -> None:
        self.entry, self.group, self.number = entry, str(entry["process_group"][0]), int(entry["collective_seq_id"])
        self.name = str(entry["profiling_name"]).rpartition(":")[2]
        self.is_open = not entry["retired"]
        # A name is like "send 0->3" or "recv 0<-3".
        peer = self.name.replace("<-", "->").rpartition("->")[2]
        self.peers = ([int(peer)] if peer.isdigit() else []) if entry.get("is_p2p") else None

    @property
    def elements(self) -> int:
        return sum(map(_elements, self.entry["input_sizes"]))

    @property
    def dtype(self) -> str:
        return "".join(self.entry.get("input_dtypes", ())[:1])


def operations(entries: list[Entry]) -> list[Operation]:
    """List what a rank has called, the oldest first."""
    found: list[Operation] = []
    for entry in entries:
        operation = Operation(entry)
        parts: list[Operation] = []
        while operation.name.endswith("coalesced") and found and _is_a_part(found[-1], operation):
            parts.insert(0, found.pop())
        if parts and parts[0].peers is not None:
            operation.peers = [peer for part in parts for peer in part.peers or ()]
        found.append(operation)
    # The recorder may have overwritten the parts of the batch that its oldest entry closes.
    return found[1:] if found and found[0].name == "coalesced" and found[0].peers is None else found


def _is_a_part(earlier: Operation, closing: Operation) -> bool:
    if not earlier.is_open or earlier.name.endswith("coalesced") or earlier.group != closing.group:
        return False
    return all(earlier.entry.get(count) == closing.entry.get(count) for count in ("collective_seq_id", "p2p_seq_id"))


def states(found: list[Operation], members: dict[str, list[int]]) -> dict[str, dict[str, Any]]:
    """Return, by the name of each of NCCL's groups, the fields of its `Group` that say what is open in it."""
    groups: dict[str, dict[str, Any]] = {}
    first_open = next((each for each in found if each.is_open), None)
    for operation in found:
        is_a_collective = operation.peers is None
        fresh = {"is_open": False, "completed": operation.number - is_a_collective, "peers": []}
        group = groups.setdefault(operation.group, fresh)
        group["is_open"] |= operation.is_open
        ranks = members.get(operation.group, [])
        peers = [ranks[peer] for peer in operation.peers or () if operation.is_open and peer < len(ranks)]
        group["peers"] = list(dict.fromkeys([*group["peers"], *peers]))
        if is_a_collective and not operation.is_open:
            group["completed"] = operation.number
        if operation is first_open:
            group.update(holds_the_oldest=True, oldest_peers=None if is_a_collective else peers)
    return groups


def is_before_its_calls(found: list[Operation]) -> bool:
    """Tell whether the GPU has started none of the calls that are open, so that it is busy with something else.

    That is known only under TORCH_NCCL_ENABLE_TIMING, without which no entry has a time at which it started.
    """
    open_states = {each.entry.get("state") for each in found if each.is_open}
    return open_states == {"scheduled"} and any(each.entry.get("time_discovered_started_ns") for each in found)


def calls(found: list[Operation], keys: dict[str, str], knows_the_open: bool = True) -> list[dict[str, object]]:
    """Return the collectives around the first open one, as `Call`s. `keys` has each group's key, by its name."""
    collectives = [each for each in found if each.peers is None]
    if not knows_the_open:
        return [_call(each, keys[each.group]) for each in collectives[-_MOST_AHEAD:]]
    first_open = next((place for place, each in enumerate(collectives) if each.is_open), len(collectives))
    return [_call(each, keys[each.group]) for each in collectives[max(first_open - _BEFORE, 0) : first_open + _AFTER]]


def _call(operation: Operation, key: str) -> dict[str, object]:
    entry = operation.entry
    # With TORCH_FR_CPP_STACK, there are frames of C++ among Python's.
    in_python = (frame for frame in entry.get("frames", ()) if frame["filename"].endswith(".py"))
    users_frames = (frame for frame in in_python if places.is_users(frame["filename"]))
    return {
        "group": key,
        "number": operation.number,
        "operation": operation.name,
        "size": operation.elements,
        "dtype": operation.dtype,
        "complete": not operation.is_open,
        "at": next((places.describe(frame["filename"], frame["line"], frame["name"]) for frame in users_frames), ""),
        "has_left_the_gpu": entry.get("state") == "completed",
    }


def _elements(shape: list[int]) -> int:
    count = 1
    for length in shape:
        count *= length
    return count


def key_of(name: str, members: list[int], recorder: str) -> str:
    """Return the key by which ranks' traces name the same group.

    The name alone is no key: disjoint groups may share one, and a group with two backends counts its calls in each.
    """
    return f"{name}/{0 if name == '0' else min(members, default='')}/{recorder}"
