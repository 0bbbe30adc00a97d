"""Telling whether launchers that were started separately, one on each node, belong to the same job.

Each sends an `Identity` when it joins the rendezvous: the options that must agree, and its script's name and arguments.
The first node compares that with its own. Arguments may differ where each has its node's number or name. This module
also derives the secret by which nodes prove themselves, for jobs that have no LAUNCH_TOKEN.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shlex
import socket

from ..config.job import Job
from ..config.plan import Plan
from ..node.system import network
from ..node.wire.handshake import Identity
from ..text.words import shorten

# The limits for all arguments together and for one. Text past them is sent as a digest, and so must match exactly.
_MOST_CHARACTERS, _LONGEST_WORD = 8000, 300
_NODE_NUMBER_VARIABLES = ("JOB_COMPLETION_INDEX", "PET_NODE_RANK", "NODE_RANK", "RANK")
_LARGEST_SCRIPT = 16 << 20
# A settings file is an argument such as conf/a.yaml. Only the first few are compared.
_SETTINGS_FILE, _MOST_SETTINGS = r"[ -~]{1,200}\.(py|ya?ml|toml|gin|cfg|ini|json)", 8


def identity_of(job: Job, plan: Plan) -> Identity:
    """Describe this node's job. The description crosses the network, so secrets in its arguments are masked."""
    assert plan.rendezvous
    words = [_shortened(job.secrets.mask(str(word))) for word in (os.path.basename(job.title), *job.args)]
    while len(json.dumps(words)) > _MOST_CHARACTERS:
        half = len(words) // 2
        words[half:] = [_digest(json.dumps(words[half:]))]
    own, rank = plan.hosts[plan.rendezvous.node_rank or 0].name, plan.rendezvous.node_rank
    numbers = (
        [rank] if rank is not None else [int(n) for n in map(os.getenv, _NODE_NUMBER_VARIABLES) if n and n.isdigit()]
    )
    numbers += plan.rendezvous.own_numbers
    names = {own, socket.gethostname(), socket.gethostname().partition(".")[0], *list(network.interfaces())[:16]}
    return Identity(
        options={
            "--nnodes": str(plan.size),
            "--grow": str(plan.grows),
            "--prepare": f"{bool(job.prepare)} {bool(job.prepare_dir)}",
        },
        rdzv_id=_digest(job.dialect.rdzv_id) if job.dialect.rdzv_id not in ("", "none") else "",
        name=job.name or "",
        words=words,
        settings=_settings_of(job),
        own_numbers=numbers,
        own_names=sorted(filter(None, names)),
    )


def _settings_of(job: Job) -> dict[str, str]:
    """Return a digest of each settings file that the script's arguments name.

    Two experiments may be two folders, each with a config.yaml of its own.
    """
    paths = (job.secrets.mask(str(word)).rpartition("=")[2] for word in job.args)
    digests: dict[str, str] = {}
    for path in paths:
        full = os.path.join(job.cwd, path)
        if re.fullmatch(_SETTINGS_FILE, path) and len(digests) < _MOST_SETTINGS and os.path.isfile(full):
            with contextlib.suppress(OSError), open(full, "rb") as file:
                digests[path] = hashlib.sha256(file.read(_LARGEST_SCRIPT)).hexdigest()[:32]
    return digests


def difference(ours: Identity, theirs: Identity) -> str:
    """Say why these are two jobs, or nothing if they are one."""
    if differing := [option for option, value in ours.options.items() if theirs.options.get(option) != value]:
        return f"{', '.join(differing)} is not the same"
    if ours.rdzv_id != theirs.rdzv_id:
        return "--rdzv-id is not the same"
    if ours.rdzv_id or (ours.name and ours.name == theirs.name):
        return ""
    if not _is_alike(ours.name, theirs.name, ours, theirs):
        return "--name is not the same"
    advice = "If they are one job all the same, give each node the same --name"
    if len(ours.words) != len(theirs.words):
        return f"their scripts have different numbers of arguments. {advice}"
    for before, our_word, their_word in zip(["", *ours.words], ours.words, theirs.words, strict=False):
        if not _is_alike(our_word, their_word, ours, theirs):
            one, other = (shorten(shlex.quote(word), 60) for word in (our_word, their_word))
            option = f"{shorten(before, 60)} " if before.startswith("-") and not our_word.startswith("-") else ""
            return f"one has {option}{one} where the other has {option}{other}. {advice}"
    for path, digest in ours.settings.items():
        if theirs.settings.get(path, digest) != digest:
            return f"their copies of {path} differ. {advice}"
    return ""


def _is_alike(our_word: str, their_word: str, ours: Identity, theirs: Identity) -> bool:
    """Tell whether two words differ only where each has its own node's number or name."""
    names = sorted(filter(None, {*ours.own_names, *theirs.own_names}), key=len, reverse=True)
    whole_name = "|".join(rf"{re.escape(name)}(?!\d)" for name in names) or "(?!)"
    # Split both words into host names, numbers such as 7 or 1.5e-3, and single characters. If that fails, try without
    # the names, since "node1" may also be the word "node" and the number of node 1.
    for piece_pattern in (rf"{whole_name}|\d+(?:\.\d+)?(?:e-?\d+)?|.", r"\d+(?:\.\d+)?(?:e-?\d+)?|."):
        left, right = (re.findall(piece_pattern, word, re.S) for word in (our_word, their_word))
        if len(left) == len(right) and all(_fits(*pair, ours, theirs) for pair in zip(left, right, strict=True)):
            return True
    return False


def _fits(left: str, right: str, ours: Identity, theirs: Identity) -> bool:
    """Tell whether two pieces of a word are equal, or are each the name or the number of its own node."""
    if left == right or (left in ours.own_names and right in theirs.own_names):
        return True
    are_numbers = left.isdecimal() and right.isdecimal() and len(left + right) < 20
    return are_numbers and int(left) in ours.own_numbers and int(right) in theirs.own_numbers


def secret_from_the_code(job: Job) -> str:
    """Return a digest of the job's own script, or "" if it has no file of its own, as with an installed module."""
    if job.mode == "module":
        stem = job.title.replace(".", "/")
        paths = [f"{top}{stem}{ending}" for top in ("", "src/") for ending in (".py", "/__main__.py")]
    elif job.mode == "program":  # as in: bash run.sh
        paths = [word for word in (job.title, *job.args) if word.endswith((".py", ".sh")) or word.startswith("./")]
    else:
        paths = [job.title, f"{job.title}/__main__.py"]
    for path in (os.path.join(job.cwd, each) for each in paths):
        if os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                return hashlib.sha256(b"launch-token\0" + file.read(_LARGEST_SCRIPT)).hexdigest()
    return ""


def _shortened(word: str) -> str:
    return word if len(word) <= _LONGEST_WORD else word[: _LONGEST_WORD - 40] + _digest(word[_LONGEST_WORD - 40 :])


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
