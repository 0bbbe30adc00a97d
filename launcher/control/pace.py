"""Tracks how one attempt's training goes: its steps, its stalls and its slow ranks. It runs in the controller.

Progress is an optimizer step, a collective, or a line that --progress matches. Each host's agent reports its ranks'
progress in a pulse, with each heartbeat. Some pulses also carry profiles, which say where a rank spends its time.
stages/pace_watch.py makes findings of these figures, and time_accounts.py adds them up for the report.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ..config.job import Job
from ..diagnosis.findings.slowness import Slow, slow_ranks
from ..node.wire.from_agent import Joining, Pulse
from ..node.wire.progress import Profile
from ..results import SlowRank
from .roster import Node

_WARN_AFTER, _LOOK_AFTER = 120.0, 10.0  # the least seconds without progress, for `warn_after` and `inspect_after`
_GAPS_IN_A_STALL = 5  # a stall lasts at least this many of the usual gaps between two steps
_PROFILE_SECONDS = 20.0  # the least time that a profile covers


class Pace:
    """The progress of one attempt with `world` ranks, summed up from the pulses of all its hosts."""

    def __init__(self, job: Job, world: int) -> None:
        self._job, self._world = job, world
        self.first_at: float | None = None  # the time of the first progress
        self.first_step_at: float | None = None
        self.set_up: float | None = None  # as in `Pulse`
        self.moved_at = -math.inf  # the time of the latest progress
        self.stalls: list[tuple[float, float]] = []  # when each stall that is over began and ended
        self.is_stalled = False  # the user was warned of a stall, which still lasts
        self.slow: list[SlowRank] = []  # the ranks that are slow at present
        self.slow_gpus: dict[Node, list[SlowRank]] = {}  # the ranks whose GPU is slow at present
        self.ever_slow: dict[int, SlowRank] = {}
        # The usual seconds between two steps, the seconds of the longest stall, and when `slow` was last set.
        self._usual_gap = self._longest_stall = self._slow_at = 0.0
        self._heard: dict[Node, float] = {}  # the time of each host's latest pulse, oldest first
        self._last_moves: dict[Node, float] = {}  # each host's latest progress, in seconds after its first
        self._counts: dict[Node, Pulse] = {}  # each host's latest pulse that has steps
        self._joining: dict[Node, tuple[float, float]] = {}  # when its first rank began that, and `all_connecting`
        self._profiles: dict[Node, tuple[Profile, Profile, float]] = {}  # typical rank, busiest rank, arrival

    def hear(self, node: Node, pulse: Pulse, now: float) -> float:
        """Take in a host's pulse. Return the length of the stall that it ends, or 0 if it ends none."""
        self._heard.pop(node, None)
        self._heard[node] = now
        self.first_at = min(now - pulse.since_first, math.inf if self.first_at is None else self.first_at)
        if pulse.since_first_step is not None and self.first_step_at is None:
            self.first_step_at, self.set_up = now - pulse.since_first_step, None
        if pulse.set_up is not None and (pulse.since_first_step is None) == (self.first_step_at is None):
            self.set_up = min(pulse.set_up, math.inf if self.set_up is None else self.set_up)
        if pulse.steps:
            self._counts[node] = pulse
        if pulse.typical and pulse.busiest:
            self._profiles[node] = pulse.typical, pulse.busiest, now
        before, self._last_moves[node] = self._last_moves.get(node, -1), pulse.since_first - pulse.idle
        gap = now - pulse.idle - self.moved_at
        # Whether the host has progressed is judged by its own clock, since pulses vary in their delay.
        if gap <= 0 or self._last_moves[node] < before + 0.001:
            return 0
        self.moved_at, self._usual_gap = now - pulse.idle, pulse.usual_gap
        if not self.is_stalled:
            return 0
        self.is_stalled = False
        self.stalls.append((self.moved_at - gap, self.moved_at))
        self._longest_stall = max(self._longest_stall, gap)
        return gap

    def hear_of_joining(self, node: Node, joining: Joining, now: float) -> None:
        if joining.longest:
            self._joining[node] = now - joining.longest, joining.all_connecting
        else:
            self._joining.pop(node, None)

    @property
    def joining_since(self) -> float | None:
        """The time from which some rank has been making a process group, as long as there has been no progress."""
        return min((since for since, _ in self._joining.values()), default=None) if self.first_at is None else None

    def all_connecting_for(self, hosts: int) -> float:
        """Return the seconds for which the ranks of all hosts have been waiting for NCCL to connect them."""
        are_all = self.first_at is None and len(self._joining) == hosts
        return min((seconds for _, seconds in self._joining.values()), default=0) if are_all else 0

    def steps(self) -> tuple[int, float]:
        """Return the steps so far, and the seconds from the first to the last.

        They are those of the rank that has most, or at a standstill under NCCL, of the one that has fewest.
        """
        counts = {node: (pulse.steps, pulse.stepping) for node, pulse in self._counts.items()}
        standing = [counts[node] for node, pulse in self._counts.items() if pulse.stands_still]
        return min(standing) if standing else max(counts.values(), default=(0, 0))

    def hear_of_slow_gpus(self, node: Node, ranks: list[SlowRank]) -> None:
        self.slow_gpus[node] = ranks
        self.ever_slow.update((each.rank, each) for each in ranks)

    def forget(self, node: Node) -> None:
        self._heard.pop(node, None)
        self._profiles.pop(node, None)

    @property
    def idle(self) -> float:
        """The seconds since the latest progress.

        Only the time up to which every host has reported counts, since a pulse may be held up on its way.
        """
        return max(next(iter(self._heard.values())) - self.moved_at, 0) if self._heard else 0

    @property
    def warn_after(self) -> float:
        """The seconds without progress after which the user is warned.

        Without --stall-warning it grows, since a pause that the job has once come back from is not worth another
        warning.
        """
        if self._job.stall_warning is not None:
            return self._job.stall_warning or math.inf
        return max(_WARN_AFTER, _GAPS_IN_A_STALL * self._usual_gap, 1.5 * self._longest_stall)

    @property
    def inspect_after(self) -> float:
        """The seconds without progress after which the ranks' collectives are first compared.

        A mismatch between those is worth a warning long before a mere pause is.
        """
        return min(max(_LOOK_AFTER, _GAPS_IN_A_STALL * self._usual_gap), self.warn_after)

    def find_slow_ranks(self, now: float, gpu_idles: Callable[[Node, int], float]) -> list[tuple[Node, Slow]]:
        """Update `slow` from the hosts' recent profiles, and return the ranks that are newly found slow.

        `gpu_idles` says how much more of its time a rank's GPU is idle than the others'.
        """
        fresh = {node: each for node, each in self._profiles.items() if now < each[2] + _PROFILE_SECONDS / 4}
        # Ranks are compared only if most hosts have sent a profile lately.
        if self.first_at is None or len(fresh) <= len(self._heard) / 2:
            found = []
        else:
            # The more ranks and periods have been looked at, the likelier it is that one seems slow by chance.
            chances = self._world * (now - self.first_at) / _PROFILE_SECONDS
            found = slow_ranks([each[0] for each in fresh.values()], [each[1] for each in fresh.values()], chances)
        hosts = {rank: node for node, each in fresh.items() for rank in each[1].ranks if rank in node.ranks}
        found = [each for each in found if each.ranks and hosts.keys() >= set(each.ranks)]
        found = [
            each._replace(excess=min(each.excess, gpu_idles(hosts[each.ranks[0]], each.ranks[0])))
            if each.may_be_hidden
            else each
            for each in found
        ]
        found = [each for each in found if each.excess]
        new = [(hosts[each.ranks[0]], each) for each in found if not self.ever_slow.keys() >= set(each.ranks)]
        if found or now > self._slow_at + _PROFILE_SECONDS / 2:
            self.slow = [SlowRank(rank, hosts[rank].label, each.at) for each in found for rank in each.ranks]
            self._slow_at = now
        self.ever_slow.update((each.rank, each) for each in self.slow)
        return new
