"""A model of a job with tensor, expert, pipeline and data parallelism, which writes the dumps of its time-out.

Each rank's GPU does its calls in order, except that a send may finish later. Its CPU runs some calls ahead.
"""

import collections
import json
import pickle

TENSOR, DATA, STAGES = 2, 2, 3
WORLD = TENSOR * DATA * STAGES
_IN_A_STAGE = TENSOR * DATA


def groups_of(rank):
    stage = range(rank - rank % _IN_A_STAGE, rank - rank % _IN_A_STAGE + _IN_A_STAGE)
    return {
        "default_pg": tuple(range(WORLD)),
        "tensor": tuple(each for each in stage if each // TENSOR == rank // TENSOR),
        "expert": tuple(stage),
        "pipeline": tuple(range(rank % _IN_A_STAGE, WORLD, _IN_A_STAGE)),
        "data": tuple(each for each in stage if each % TENSOR == rank % TENSOR),
    }


def program(rank):
    """List a rank's calls in four steps: each one's group, operation and peer."""
    layer = [("tensor", "_all_gather_base", None), ("expert", "all_to_all", None), ("tensor", "all_reduce", None)]

    def one_way(direction):
        before, after = rank - direction, rank + direction
        receive, send = [("pipeline", "recv", before)], [("pipeline", "send", after)]
        return receive * (0 <= before < WORLD) + layer + send * (0 <= after < WORLD)

    step = one_way(_IN_A_STAGE) * 2 + one_way(-_IN_A_STAGE) * 2
    return [*step, ("data", "all_reduce", None), ("default_pg", "all_reduce", None)] * 4


class Job:
    """`stops` has, for each broken rank, how many calls its CPU makes, or with `on_the_gpu`, its GPU does."""

    def __init__(self, stops, ahead, on_the_gpu=False, sends_wait=True):
        self.programs = [program(rank) for rank in range(WORLD)]
        self.done = [set() for _ in range(WORLD)]
        self._stops, self._ahead, self._on_the_gpu, self._sends_wait = stops, ahead, on_the_gpu, sends_wait
        while self._advance():
            pass

    def _running(self, rank):
        """List the calls that the GPU is in: any sends that it has passed, and the first call that it waits for."""
        found = []
        for place, (_, operation, _) in enumerate(self.programs[rank]):
            if place not in self.done[rank]:
                found.append(place)
                if operation != "send" or self._sends_wait:
                    break
        return found

    def enqueued(self, rank):
        limit = len(self.programs[rank]) if self._on_the_gpu else self._stops.get(rank, len(self.programs[rank]))
        return min(limit, max(self._running(rank), default=limit) + 1 + self._ahead[rank])

    def _advance(self):
        meetings = collections.defaultdict(list)
        for rank, calls in enumerate(self.programs):
            for place in (each for each in self._running(rank) if each < self._stops.get(rank, len(calls))):
                label, operation, peer = calls[place]
                ranks = groups_of(rank)[label] if peer is None else (rank, peer)[:: 1 if operation == "send" else -1]
                meetings[label, ranks, calls[:place].count(calls[place])].append((rank, place))
        over = [each for (_, ranks, _), arrived in meetings.items() if len(arrived) == len(ranks) for each in arrived]
        for rank, place in over:
            self.done[rank].add(place)
        return over

    def is_idle(self, rank):
        return len(self.done[rank]) == self.enqueued(rank)

    def dump(self, rank, only_open=False, batches=False, began=1.7e9):
        groups = groups_of(rank)
        names = {label: str(place * 100 + min(ranks)) for place, (label, ranks) in enumerate(groups.items())}
        collectives, transfers = collections.Counter(), collections.Counter()
        entries, status = [], {}
        for place, (label, operation, peer) in enumerate(self.programs[rank][: self.enqueued(rank)]):
            is_done, pg_id, counts = place in self.done[rank], [*groups].index(label), collectives
            if peer is not None:
                own, other = map(groups[label].index, (rank, peer))
                operation, counts = f"{operation} {own}{'->' if operation == 'send' else '<-'}{other}", transfers
            counts[label] += 1
            numbers = status.setdefault(str(pg_id), {"last_completed_collective": -1, "last_started_collective": -1})
            numbers["last_enqueued_collective"] = counts[label]
            if is_done:
                numbers["last_completed_collective"] = counts[label]
            parts = (
                [(operation, False), ("coalesced", is_done)] if batches and peer is not None else [(operation, is_done)]
            )
            for name, is_retired in parts:
                entries.append({
                    "record_id": len(entries), "pg_id": pg_id, "process_group": (names[label], label),
                    "collective_seq_id": collectives[label], "p2p_seq_id": transfers[label],
                    "profiling_name": f"nccl:{name}", "is_p2p": " " in name, "retired": is_retired,
                    "state": "completed" if is_retired else "scheduled", "timeout_ms": 600_000,
                    "input_sizes": [[8]], "input_dtypes": ["Float"],
                    "time_created_ns": int((began + place / 100) * 1e9),
                    "time_discovered_completed_ns": int((began + 2) * 1e9) if is_retired else None,
                })  # fmt: skip
        config = {names[label]: {"desc": label, "ranks": json.dumps(ranks)} for label, ranks in groups.items()}
        kept = [entry for entry in entries if not (only_open and entry["retired"])]
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": kept}

    def write(self, folder, ranks=range(WORLD), name="nccl_trace_rank_{}", **options):
        folder.mkdir(parents=True, exist_ok=True)
        for rank in ranks:
            dump = self.dump(rank, **options)
            path = folder / name.format(rank)
            path.write_bytes(json.dumps(dump).encode() if name.endswith(".json") else pickle.dumps(dump, 2))
