"""Telling settings from outputs and data by their names, and by the options that name them on the command line.

A job's settings are frozen and its outputs must not be, though both are JSON and YAML files in its folder. What the job
is seen to write settles that. These rules are for what was written unseen, so in doubt they say "output".
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import Collection, Iterable, NamedTuple, Sequence

from ..rank.journal import CODE_ENDING, SETTINGS_ENDINGS
from ..wire.frozen import ANY_JSON, CODE, LIKELY_SETTINGS, MAYBE_OUTPUT, SETTINGS, UNSERVED

UNSERVED_ENDINGS = (".sh", ".bash", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx")
ENDINGS = (CODE_ENDING, *SETTINGS_ENDINGS, *UNSERVED_ENDINGS)


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_OF_SETTINGS = _set(
    "conf confs config configs configuration configurations cfg cfgs settings hparams params hyperparams"
    " hyperparameters hyp args arguments options opts recipe recipes deepspeed hydra gin"
)
_OF_STATE = _set("state latest last best progress status control stop pause done lock")
_OF_OUTPUTS = _set(
    "out output outputs checkpoint checkpoints ckpt ckpts save saved saves resume result results log logs metrics stats"
    " history summary report cache step steps epoch meta metadata index manifest runs wandb mlruns multirun artifacts"
    " snapshot snapshots tmp temp work workdir"
)
# Of those, the names that nobody gives to a folder of code, unless it is a package.
_NOT_OF_CODE = _set("out output outputs checkpoint checkpoints ckpt ckpts results logs cache runs wandb artifacts tmp")
_OF_DATA = _set("data dataset datasets corpus shard shards vocab tokenizer labels annotations samples")
_OF_A_SPLIT = _set("train val valid validation test dev eval")
_NOT_THE_PROJECT = ("__pycache__", "site-packages", "dist-packages", "node_modules")
# What a folder holds if a job has saved a model or logged a run in it.
_SIGN_OF_A_RUN = re.compile(
    r".*\.(pt|pth|ckpt|safetensors|distcp|bin)|events\.out\..*|\.hydra|(checkpoint|global_step|step|epoch)[-_=]?\d.*"
)
# The kinds of folder: an ordinary one, one of settings such as Hydra's, one of data, and one of outputs.
PLAIN, OF_SETTINGS, OF_DATA, OF_OUTPUTS = range(4)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def is_never_entered(name: str) -> bool:
    return name.startswith(".") or name in _NOT_THE_PROJECT


def kind_of_folder(name: str, above: int, holds: Iterable[str] = ()) -> int:
    """Return a folder's kind, from its name, the kind of the folder above it and the names in it."""
    words = _words(name)
    if any(map(_SIGN_OF_A_RUN.fullmatch, holds)) or above == OF_OUTPUTS:
        return OF_OUTPUTS
    if above == OF_SETTINGS or words & _OF_SETTINGS:  # Hydra's groups have names such as data and checkpoint
        return OF_SETTINGS
    if words & (_OF_OUTPUTS | _OF_STATE):
        return OF_OUTPUTS
    return OF_DATA if words & _OF_DATA else above


def may_hold_code(name: str, holds: Collection[str]) -> bool:
    """Tell whether the Python files in a folder of outputs may be the user's, as in metrics/, and not a saved copy."""
    return "__init__.py" in holds or not (_words(name) & _NOT_OF_CODE or "config.json" in holds)


def doubt_of(name: str, folder_kind: int, is_vouched_for: bool) -> int:
    """Return a file's doubt. Git vouches for one that it tracks, and the user for one on the command line."""
    if name.endswith(CODE_ENDING):
        return CODE
    if name.endswith(UNSERVED_ENDINGS):
        return UNSERVED
    if folder_kind != PLAIN:
        return SETTINGS if folder_kind == OF_SETTINGS else MAYBE_OUTPUT
    words, is_json = _words(name.rpartition(".")[0]), name.endswith(".json")
    if words & _OF_STATE:
        return MAYBE_OUTPUT
    if words & _OF_SETTINGS:
        return SETTINGS
    if words & _OF_OUTPUTS or (is_json and words & (_OF_DATA | _OF_A_SPLIT)):
        return MAYBE_OUTPUT
    return SETTINGS if is_vouched_for else ANY_JSON if is_json else LIKELY_SETTINGS


def is_called_settings(path: str) -> bool:
    """Tell whether a file's own name, or that of a folder near it, says that it is settings and no job's state."""
    folder, name = os.path.split(path)
    kind = PLAIN
    with contextlib.suppress(OSError):
        above = OF_SETTINGS if _words(os.path.basename(os.path.dirname(folder))) & _OF_SETTINGS else PLAIN
        kind = kind_of_folder(os.path.basename(folder), above, os.listdir(folder))
    return doubt_of(name, kind if kind != OF_DATA else PLAIN, is_vouched_for=False) == SETTINGS


class Named(NamedTuple):
    """The paths that a command line names, with links to folders resolved. They need not exist."""

    settings: list[str]  # by an option such as --config
    outputs: list[str]  # by one such as --output-dir, --resume or --data
    others: list[str]  # files of code or settings, by any other option or by none


def named_in(words: Sequence[str], folder: str) -> Named:
    """Find the paths in `--name PATH`, `--name=PATH`, `name=PATH`, argparse's `@PATH` and a word by itself."""
    named = Named([], [], [])
    for before, word in zip(["", *words], words):
        name, equals, value = word.partition("=")
        if not equals:
            name, value = before if before.startswith("-") and "=" not in before else "", word
        if not value or value.startswith("-") or len(value) > 4096:
            continue
        option = _words(name)
        if value.startswith("@"):
            named.settings.append(os.path.join(folder, value[1:]))
        elif option & _OF_SETTINGS and not option & {"out", "output", "save", *_OF_STATE}:
            named.settings.append(os.path.join(folder, value))
        elif option & (_OF_OUTPUTS | _OF_STATE) or (option & _OF_DATA and not value.endswith((".yaml", ".yml"))):
            named.outputs.append(os.path.join(folder, value))
        elif value.endswith(ENDINGS):
            named.others.append(os.path.join(folder, value))
    return Named(*([_resolved(path) for path in paths] for paths in named))


def _resolved(path: str) -> str:
    if os.path.isdir(path):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
