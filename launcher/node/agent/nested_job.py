"""Tells whether the launchers that two ranks start would run the same job, or each a job of its own.

They differ if their arguments or working folders do, or if the ranks have given them different small numbers in
variables, as in CUDA_VISIBLE_DEVICES=$LOCAL_RANK. Ports, ids and the time of day do not count: a script that is run
twice picks those anew.
"""

from __future__ import annotations

import os
import re
import time
from typing import Mapping

from ..checks.own_variables import is_set_by_launch
from ..system import launchers, procs
from ..system.digests import digest
from ..system.lookout import Sighting, lineage
from ..wire.from_agent import StartsLauncher

_PICKED_ANEW = r"(master|main.process).port|rdzv.(id|endpoint)"


def describe(
    rank: int, seen: Sighting, env: Mapping[str, str], of_the_rank: Mapping[str, str]
) -> StartsLauncher | None:
    """Sum up a launcher that has the variables `env`, below a rank that began with those of `of_the_rank`.

    Return None for one that only runs its script, as one more process of that rank.
    """
    flags = " ".join(seen.words)
    if seen.name == "accelerate" and _number(flags, "num.processes") == 1:
        return None
    chosen = {
        name: value
        for name, value in env.items()
        if value != of_the_rank.get(name) and not is_set_by_launch(name)
        if name.endswith("_VISIBLE_DEVICES") or re.fullmatch(r"\d{1,3}(,\d{1,3})*", value)
    }
    folder = procs.read_link(f"/proc/{seen.pid}/cwd")
    job = digest(seen.name, _without_chance(seen), sorted(chosen.items()), folder)
    return StartsLauncher(rank, seen.name, job, _copies_that_join(seen, flags, env))


def _without_chance(seen: Sighting) -> list[str]:
    """Drop the values of the flags for ports and ids, and from each word the present time and a shell's $$."""
    today = time.strftime("%Y-?%m-?%d([-_T:.]?[0-9][0-9]){0,3}").replace("-?", "[-_]?")
    now = f"{today}|{str(int(time.time()))[:5]}[0-9]{{5,}}|/tmp\\.\\w{{10}}"  # the last is a name from mktemp
    now += "".join(rf"|(?<=[-_/.]){pid}(?!\d)" for pid in lineage(seen.pid) if pid >= 1000)  # a small one may be a rank
    kept = []
    for before, word in zip(["", *seen.words], seen.words):
        if not (re.fullmatch(f"--({_PICKED_ANEW})", before) or re.match(f"--({_PICKED_ANEW})=", word)):
            kept.append(re.sub(now, "", word))
    return kept


def _copies_that_join(seen: Sighting, flags: str, env: Mapping[str, str]) -> int:
    """Return how many equal copies of a launcher make up one job, as the nodes of `--nnodes 2` do. 0 is unknown."""
    if _number(flags, "(?:node|machine).rank") is not None:
        return 1  # each node has another number, so equal ones do not belong together
    if nodes := _number(flags, "nnodes|num.machines") or _number(f"--nnodes={env.get('PET_NNODES')}", "nnodes"):
        return nodes
    if seen.name == "accelerate":
        named = re.search(r"--config.file[= ](\S+)", flags)
        home = env.get("HF_HOME", os.path.join(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
        path = named[1] if named else os.path.join(os.path.expanduser(home), "accelerate/default_config.yaml")
        found = re.search(r'num_machines"?: *(\d+)', launchers.start_of(os.path.join(f"/proc/{seen.pid}/cwd", path)))
        return int(found[1]) if found else 1
    # A program that calls torchrun may have worked out its flags from the rank's number.
    return 0 if seen.in_process and not re.search(r"--nproc.per.node", flags) else 1


def _number(flags: str, name: str) -> int | None:
    """Return the value of the first flag whose name matches a pattern. Of a range such as 1:4, that is the end."""
    found = re.search(rf"(?<!\S)--(?:{name})[= ](?:\d{{1,9}}:)?(\d{{1,9}})(?!\S)", flags)
    return int(found[1]) if found else None
