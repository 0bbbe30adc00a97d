"""Which environment variables finished preprocessing depends on, and whether a later job has other values.

Python's hook says which ones a process has read. A shell or a native program reads them unseen, so there every name
counts that stands in its command line, in its script or in the program itself.
"""

from __future__ import annotations

import os
import re
from typing import Iterable

from ..location import NODE_FOLDER
from ..observe.uses import Uses
from ..system.digests import digest
from . import facts, path_kinds, states
from .facts import Variables

# The C library or the interpreter reads these for every program.
_ALWAYS = {
    "TZ",
    "LANG",
    "LC_ALL",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_NUMERIC",
    "PYTHONOPTIMIZE",
    "PYTHONUTF8",
}
_NEVER = re.compile(r"_?LAUNCH_.*|_|(OLD)?PWD|SHLVL")
# These count only if an input lies there.
_SCRATCH = re.compile(r"(\w+_)?TE?MP(_?DIR)?|XDG_RUNTIME_DIR")
# These count only if an input is named after them. They are new with each job, and mostly read for a log.
_JOB_ID = re.compile(r"(SLURM_(ARRAY_)?|PBS_|LSB_)?JOB_?ID")
# These describe a login, a machine, a job or a way of logging, and libraries read them all the time. One counts only if
# the user's own code or settings ask for it.
_ROUTINE = re.compile(
    r"HOME|USER(NAME)?|LOGNAME|MAIL|SHELL|HOST(NAME)?|DISPLAY|(COLOR)?TERM.*|COLUMNS|LINES|\w*COLORS?|EDITOR|PAGER|STY"
    r"|PATH|(MAN|INFO|MODULE|LD_LIBRARY_)PATH|HIST\w+|PS\d|PYTHON(UNBUFFERED|DONTWRITEBYTECODE|FAULTHANDLER|BREAKPOINT)"
    r"|(SSH|XDG|DBUS|TMUX|VSCODE|LC|KRB5|BASH|CONDA|VIRTUAL_ENV|SLURM|SBATCH|SRUN|PBS|LSB|LSF|SGE|JOB|KUBERNETES|PMI|OMPI"
    r"|CUDA|CUDNN|NVIDIA|ROCR|HIP|NCCL|GLOO|OMP_|MKL|OPENBLAS|KMP|TORCH|PYTORCH|TRITON|HF_|HUGGING|TRANSFORMERS|TOKENIZERS"
    r"|SSL_|REQUESTS_|CURL_|ACCELERATE|TQDM|WANDB|MLFLOW|COMET|NEPTUNE|CLEARML).*"
    r"|(\w+_)?(EXP|EXPERIMENT|RUN|JOB)_?(NAME|ID)|\w+_(TOKEN|KEY|KEY_ID|SECRET|PASSWORD|THREADS|PROXY|proxy)"
)
_READS_ANY = re.compile(rb"\$\{!|\bprintenv\s*($|[|>)\0])|(^|[\s(;])env\s*($|[|>)])", re.M)
_NAME = re.compile(rb"(?<=\$)[A-Za-z_]\w*|(?<=\$\{)[A-Za-z_]\w*|(?<=env:)[A-Za-z_]\w*|\b[A-Z][A-Z0-9_]*\b")
_NAME_IN_A_PROGRAM = re.compile(rb"([A-Z][A-Z0-9_]+)\0")
_MOST_BYTES_OF_TEXT, _MOST_BYTES_OF_A_PROGRAM, _MOST_SETTINGS_FILES, _MOST_NAMES = 1 << 20, 32 << 20, 200, 20_000


def changed(then: Variables, env: dict[str, str]) -> list[str]:
    """Name the variables that count, and that differ in `env`."""
    now = _values(then, env)
    return [name for name in {**then.values, **now} if then.values.get(name) != now.get(name)]


def scratch_paths(env: dict[str, str]) -> list[str]:
    """Return the paths that routine variables name. They may exist for one job alone."""
    names = (name for name in env if _SCRATCH.fullmatch(name) or _ROUTINE.fullmatch(name))
    return [os.path.realpath(env[name]) for name in names if env[name].startswith("/")]


def conclude(uses: Uses, inputs: list[str], env: dict[str, str], earlier: Variables | None) -> Variables:
    """Decide which variables count, given the whole paths of the files that do. The `earlier` ones still do."""
    own = [path for path in inputs if not path_kinds.is_installed(path)]
    names, any_may_count = _names_read(uses, own)
    names = {name for name in names if _leads_to_an_input(name, env, own)}
    if _reads_from_home(uses, own, env):
        names.add("HOME")

    salt = earlier.salt if earlier else os.urandom(16).hex()
    read = {_of_name(salt, name) for name in names}.union(earlier.read if earlier else ())
    on_path = set(map(os.path.realpath, env.get("PATH", "").split(":")))
    found_by = {
        "PATH": {
            path_kinds.name_of(path) for path in uses.programs if os.path.realpath(os.path.dirname(path)) in on_path
        },
        "PYTHONPATH": uses.top_modules,
        "LD_LIBRARY_PATH": {path_kinds.name_of(path) for path in (*inputs, *uses.links) if path_kinds.is_library(path)},
    }
    sought = {
        name: sorted(found.union(earlier.found_by.get(name, ()) if earlier else ())) for name, found in found_by.items()
    }
    variables = Variables(salt, sorted(read), any_may_count, {}, sought if uses.was_traced else {})
    variables.values = _values(variables, env)
    return variables


def _leads_to_an_input(name: str, env: dict[str, str], own_files: list[str]) -> bool:
    """Tell whether a scratch folder or a job's id is part of an input's path. For any other variable, return True."""
    if not (_SCRATCH.fullmatch(name) or _JOB_ID.fullmatch(name)):
        return True
    value = os.path.realpath(env[name]) if env.get(name, "").startswith("/") else env.get(name)
    in_a_path = re.compile(rf"(?<![0-9a-z]){re.escape(value or '')}(?![0-9a-z])")
    return bool(value) and any(in_a_path.search(facts.label(path, os.getcwd())) for path in own_files)


def _reads_from_home(uses: Uses, own_files: list[str], env: dict[str, str]) -> bool:
    """Tell whether a shell or a library may have found an input by "~". Hidden files there are the tools' own."""
    home, here = os.path.realpath(env.get("HOME", "/nowhere")) + "/", os.getcwd() + "/"
    at_home = (path for path in own_files if path.startswith(home) and not path.startswith(here))
    return any(
        "/." not in path[len(home) - 1 :] and path in uses.by_whole_path and not path_kinds.is_library(path)
        for path in at_home
    )


def _names_read(uses: Uses, own_files: list[str]) -> tuple[set[str], bool]:
    """Return the names that the command has read or may have, and whether it may have read any other."""
    names, in_software, own = set(uses.variables_by_own_code), set(uses.variables_by_libraries), set(own_files)
    texts = list(uses.command_lines)
    for program, paths in uses.files_by_program.items():
        texts += (_content(path, _MOST_BYTES_OF_TEXT) for path in paths & own if path != program)
        scripts = (_content(path, _MOST_BYTES_OF_TEXT) for path in paths - own if path_kinds.is_installed(path))
        in_software |= _names_in(text for text in scripts if text.startswith(b"#!"))
    texts = [text for text in texts if not text.startswith(b"\x7fELF")]
    any_may_count = uses.may_read_any_variable or any(map(_READS_ANY.search, texts))
    here = os.getcwd() + "/"
    libraries = (path for path in own if path.startswith(here) and path_kinds.is_library(path))
    for path in (*uses.files_by_program, *libraries):
        found = {name.decode() for name in _NAME_IN_A_PROGRAM.findall(_content(path, _MOST_BYTES_OF_A_PROGRAM))}
        (names if path in own and path.startswith(here) else in_software).update(found)
    names |= _names_in(texts)
    if len(names) > _MOST_NAMES:  # it must have opened data that is full of capitals
        names, any_may_count = {*uses.variables_by_own_code, *filter(_ROUTINE.fullmatch, names)}, True

    # A library may read a variable because the user's settings say so, as OmegaConf does for ${oc.env:NAME}.
    settings = [path for path in own_files if any_may_count or not path.endswith(".py")]
    settings = [path for path in settings if not path_kinds.is_library(path) and path not in uses.files_by_program]
    settings = settings[:_MOST_SETTINGS_FILES]
    asked_for = _names_in(_content(path, _MOST_BYTES_OF_TEXT) for path in settings)
    names |= set(filter(_ROUTINE.fullmatch, asked_for)) if any_may_count else asked_for & uses.variables_by_libraries
    return names | {name for name in in_software if not _is_routine_for_a_library(name)}, any_may_count


def _is_routine_for_a_library(name: str) -> bool:
    """An installed tool that asks for its task's number in an array is about to pick its data by it."""
    return bool(_ROUTINE.fullmatch(name) or _SCRATCH.fullmatch(name)) and name != "SLURM_ARRAY_TASK_ID"


def _content(path: str, most_bytes: int) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read() if os.fstat(file.fileno()).st_size <= most_bytes else b""
    except OSError:
        return b""


def _names_in(texts: Iterable[bytes]) -> set[str]:
    return {name.decode() for text in texts for name in set(_NAME.findall(text))}


def _of_name(salt: str, name: str) -> str:
    return digest(salt, name)[:10]


def _values(variables: Variables, env: dict[str, str]) -> dict[str, str]:
    read, values = set(variables.read), {}
    for name, value in env.items():
        is_unknown = variables.any_may_count and not (_ROUTINE.fullmatch(name) or _SCRATCH.fullmatch(name))
        if (name in _ALWAYS or is_unknown or _of_name(variables.salt, name) in read) and not _NEVER.fullmatch(name):
            values[name] = digest(variables.salt, value)
    for name, sought in variables.found_by.items():
        values[name] = digest(variables.salt, _where_found(name, set(sought), env))
    return values


def _where_found(variable: str, sought: set[str], env: dict[str, str]) -> list[tuple[str, str]]:
    """Pair each name with the first folder of a search path that has it. Only that matters of such a variable."""
    found: dict[str, str] = {}
    for folder in map(os.path.realpath, env[variable].split(":") if env.get(variable) else ()):
        names = [] if folder.startswith(os.path.realpath(NODE_FOLDER)) else states.names_in(folder)
        if variable == "PYTHONPATH":
            modules = states.names_that_count(facts.Fact(facts.MODULES, folder, names=[*sought]), folder, names)
            names = [name.partition(".")[0] for name in modules]
        for name in sought.intersection(names):
            found.setdefault(name, facts.label(folder, os.getcwd()))
    return sorted(found.items())
