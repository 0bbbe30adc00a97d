"""Decides whether the launchers that ranks start would run the job more than once, and words that verdict.

It is part of the controller's state machine. The agents report each such launcher (node/agent/nested_launchers.py).
"""

from __future__ import annotations

import dataclasses
import shlex

from ...config.job import Job
from ...config.wrap_line import program_of, wrap_line
from ...diagnosis import kinds
from ...diagnosis.stacks import name_ranks
from ...node.wire.from_agent import StartsLauncher
from ...results import Verdict


class Doubling:
    """The launchers that the `world` ranks of one attempt have started."""

    def __init__(self, job: Job, world: int) -> None:
        self._job, self._world = job, world
        self._hosts: dict[
            str, dict[int, str]
        ] = {}  # by the job that it would run: each rank that started it, and where
        self._starters: dict[int, str] = {}  # each rank that has started any, and where
        self.found: StartsLauncher | None = None  # the first that would run its job more than once

    def hear(self, host: str, news: StartsLauncher) -> str | None:
        """Note a launcher, and return a warning if one is due.

        The same one on each host is in order, since it may prepare that host, unless that means on every rank.
        """
        hosts = self._hosts.setdefault(news.job, {})
        shares_a_host = host in (each for rank, each in hosts.items() if rank != news.rank)
        hosts[news.rank] = host
        is_everywhere = len(hosts) == self._world and news.copies_that_join
        if len(hosts) > max(news.copies_that_join, 1) and (shares_a_host or is_everywhere):
            self.found = self.found or news
        is_the_last = news.rank not in self._starters and len(self._starters) == self._world - 1
        self._starters[news.rank] = host
        # With one on each host, or with --nnodes, they may well be the nodes of one job.
        may_join = len(set(self._starters.values())) == self._world or news.copies_that_join > 1
        if self.found or may_join or not is_the_last:
            return None
        instead = " ".join(line.strip() for line in self._instead(news.launcher))
        return f"every rank has started {news.launcher}, for jobs that differ, so all run. Was one job meant? {instead}"

    def verdict(self) -> Verdict | None:
        if not self.found:
            return None
        hosts, name = self._hosts[self.found.job], self.found.launcher
        ranks = sorted(hosts)
        verdict = kinds.NESTED_LAUNCHER.verdict(
            f"{name_ranks(ranks)} each started {name}, so the same job would have run more than once", "train"
        )
        return dataclasses.replace(
            verdict, host=hosts[ranks[0]], rank=ranks[0], hosts=list(dict.fromkeys(hosts[rank] for rank in ranks)),
            ranks=ranks, advice=[*self._instead(name), *verdict.advice], aftermath="All ranks were stopped.",
        )  # fmt: skip

    def _instead(self, name: str) -> list[str]:
        if callable(self._job.target):
            return [f"Call the function once, yourself: {name} starts the ranks."]
        program = program_of(self._job)
        line = shlex.join(program) if name == "launch" else wrap_line(self._job, program)
        return ["The program starts its ranks itself, so run it once:", f"  {line}"]
