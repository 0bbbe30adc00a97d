"""Writing down how a job was started, and making the same job from that again, for `launch rerun`.

`archive/invocation.py` has the format. What may be a secret is not written down. The second job has to be given it
anew, and is refused if it is not: it never runs with a mask in a secret's place.
"""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ..archive.invocation import VERSION, Invocation, Variable
from ..errors import LaunchError
from ..node.system.digests import digest
from ..node.wire.spec import Setting
from ..text.secrets import MASK
from . import command_line, forwarding, queued_variables, variables
from .dialect import Dialect
from .job import OPTIONS, FlagValues, Job, as_list, build, flag

_NOT_REPEATED = ("dry_run", "prepare_force", "sync_force")  # these were meant for that one time


def as_typed(name: str, checked: object) -> str | bool | list[str]:
    """Write one of launch's own options as the command line would have it, from the value that `Job` has for it."""
    if isinstance(checked, bool):
        return checked
    if isinstance(checked, float):
        return f"{checked:f}".rstrip("0").rstrip(".")
    if not isinstance(checked, tuple | frozenset):
        return str(checked)
    words = [str(each) for each in (sorted(checked) if isinstance(checked, frozenset) else checked)]
    if OPTIONS[name].repeats or name == "hosts":
        return words
    return shlex.join(words) if name == "prepare" else (":" if name == "nnodes" else ",").join(words)


def settings_from_files(job: Job) -> tuple[Setting, ...]:
    """Return the variables that a job has from anywhere but --env, which come last."""
    return job.settings[: len(job.settings) - len(variables.from_options(job.env, os.environ))]


def invocation_of(job: Job, batch: FlagValues | None = None) -> Invocation:
    secrets, is_a_function = job.secrets, callable(job.target) or callable(job.prepare)
    typed = {
        name: "" if callable(value := getattr(job, name)) else as_typed(name, value)
        for name in OPTIONS
        if name in job.given and name != "env"
    }
    options: FlagValues = {name: _masked(name, value, job) for name, value in typed.items()}
    args = [secrets.mask(word) for word in job.args] if isinstance(job.target, str) else []
    masked = [name for name in typed if options[name] != typed[name]]
    masked += (str(place) for place, word in enumerate(args) if word != job.args[place])
    from_files = len(settings_from_files(job))
    inherited = (name for name in os.environ if forwarding.is_portable(name))
    return Invocation(
        version=VERSION,
        target=job.title if job.target else None,
        is_a_function=is_a_function,
        args=args,
        options=options,
        masked=masked,
        variables=[_variable(each, job, place >= from_files) for place, each in enumerate(job.settings)],
        environment={name: _check(name, os.environ[name], job) for name in sorted(inherited)},
        dialect={
            name: _encoded(value)
            for name, value in job.dialect._asdict().items()
            if value != Dialect._field_defaults[name] and name != "settings"
        },
        batch=batch,
    )


def _masked(name: str, value: str | bool | list[str], job: Job) -> str | bool | list[str]:
    if isinstance(value, list):
        return [*map(job.secrets.mask, value)]
    if isinstance(value, bool):
        return value
    if name == "notify":  # the command may hold a webhook's address
        return MASK
    if name == "setup" and any(
        job.secrets.mask_message(text) != text for _, text in command_line.assignments_in(value)
    ):
        value = command_line.without_values(value)
    return job.secrets.mask(value)


def value_check(name: str, value: str) -> str:
    """Return a digest by which a variable's value is known again. It is too short to give the value away."""
    return digest(name, value)[:6]


def _check(name: str, value: str, job: Job) -> str:
    return "" if job.secrets.are_in(value) else value_check(name, value)


def _variable(setting: Setting, job: Job, is_an_option: bool) -> Variable:
    value = setting.value if job.secrets.mask_message(setting.value) == setting.value else None
    return Variable(setting.name, value, _check(setting.name, setting.value, job), setting.expand, is_an_option)


def _encoded(value: object) -> object:
    """Make JSON of a field of `Dialect`, with the name of its type for a container."""
    if isinstance(value, Mapping):
        return {"dict": [[key, _encoded(each)] for key, each in value.items()]}
    if isinstance(value, frozenset):
        return {"frozenset": sorted(value)}
    return {"tuple": [*map(_encoded, value)]} if isinstance(value, tuple) else value


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {key: _decoded(each) for key, each in value["dict"]}
    return frozenset(value["frozenset"]) if "frozenset" in value else tuple(map(_decoded, value["tuple"]))


def repeated(earlier: Invocation, overrides: FlagValues, more_args: Sequence[str]) -> tuple[Job, FlagValues]:
    """Make an earlier run's job again, in the current folder. Return it, and its options as a command line has them."""
    if earlier.is_a_function:
        raise LaunchError("it ran a function, which only its caller has. Run that program again.")
    options = {name: value for name, value in earlier.options.items() if name not in _NOT_REPEATED}
    if overrides or more_args:  # the name has to go on meaning what it meant
        options.pop("name", None)
    options |= {"sync": True} if earlier.options.get("sync_force") else {}
    for name in (options.keys() & set(earlier.masked)) - overrides.keys():
        if name != "notify":
            raise LaunchError(f"its {flag(name)} may hold a secret, and was not kept. Give {flag(name)} again.")
        del options[name]
    if unknown := options.keys() - OPTIONS.keys():
        raise LaunchError(f"it had {flag(min(unknown))}, which this launch lacks. Upgrade it.")
    old_files, new_files = as_list(options.pop("env_file", [])), as_list(overrides.get("env_file", []))
    given = queued_variables.from_files(new_files) + variables.from_options(
        tuple(as_list(overrides.get("env", []))), os.environ
    )
    kept = _restored_variables(earlier.variables, old_files, {setting.name for setting in given})
    for name, value in overrides.items():
        # The values of an option that may be repeated add up. ssh takes the first of a name, and all else the last.
        before = as_list(options.get(name, [])) if isinstance(value, list) else []
        options[name] = (
            value if not isinstance(value, list) else value + before if name == "ssh_option" else before + value
        )
    options["env"] = [f"{each.name}={each.value}" for each, is_an_option in kept if is_an_option] + as_list(
        overrides.get("env", [])
    )
    fields = {name: _decoded(value) for name, value in earlier.dialect.items() if name in Dialect._fields}
    dialect = Dialect(**fields, settings=tuple(each for each, is_an_option in kept if not is_an_option))
    options = {name: value for name, value in options.items() if value != []}
    job = build(earlier.target, _restored_args(earlier, more_args), options, dialect)
    # The old files are not read again. They stay named, since --sync and a later rerun have to know them.
    if files := [*old_files, *new_files]:
        job = dataclasses.replace(job, env_file=tuple(files), given=job.given | {"env_file"})
        options["env_file"] = files
    return job, options


def other_variables(earlier: Invocation, job: Job) -> list[str]:
    """Name the exported variables that are not as they were for an earlier run, whose values were not kept."""
    then, now, given = earlier.environment, invocation_of(job).environment, {each.name for each in job.settings}
    differing = sorted(name for name in {*then, *now} - given if then.get(name) != now.get(name))
    return [name + (" (not set now)" if name not in now else "" if name in then else " (new)") for name in differing]


def _restored_variables(stored: list[Variable], files: list[str], overridden: set[str]) -> list[tuple[Setting, bool]]:
    """Return the earlier variables, and whether --env gave each. A value that was not kept is looked for here."""
    wanted = [each for each in {each.name: each for each in stored}.values() if each.name not in overridden]
    at_hand = []
    if any(each.value is None for each in wanted):
        # `launch deepspeed` reads .deepspeed_env by itself.
        readable = filter(os.path.isfile, (*reversed(files), ".deepspeed_env", os.path.expanduser("~/.deepspeed_env")))
        at_hand = [(each.name, each.value) for path in readable for each in reversed(variables.from_file(path))]
    at_hand += os.environ.items()
    restored, lacking = [], []
    for each in wanted:
        fitting = (text for name, text in at_hand if name == each.name and each.check in ("", digest(name, text)[:6]))
        if (value := next(fitting, None) if each.value is None else each.value) is None:
            lacking.append(each.name)
        else:
            restored.append((Setting(each.name, value, each.expand), each.is_an_option))
    if lacking:
        names, words = ", ".join(lacking), " ".join(f"--env {name}=VALUE" for name in lacking)
        raise LaunchError(
            f"its value of {names} may be a secret, so it was not kept, and it is not set here. Add {words}."
        )
    return restored


def _restored_args(earlier: Invocation, more: Sequence[str]) -> list[str]:
    """Return the arguments with `more` added. One that held a secret is replaced by its namesake among `more`."""
    args, added = list(earlier.args), list(more)
    for place in (int(each) for each in earlier.masked if each.isdigit()):
        name, equals, _ = args[place].partition("=")
        name = name if equals else args[place - 1] if place and args[place - 1].startswith("-") else ""
        found = next((at for at, word in enumerate(added) if name and word.partition("=")[0] == name), None)
        if found is None or added[found:] == [name]:
            fix = f"Give it again: -- {name}{equals or ' '}VALUE" if name else "Type the command anew, with it"
            raise LaunchError(f"its argument {name or place + 1} held a secret, which was not kept. {fix}.")
        word = added.pop(found)
        value = word.partition("=")[2] if "=" in word else added.pop(found)
        args[place] = f"{name}={value}" if equals else value
    return args + added
