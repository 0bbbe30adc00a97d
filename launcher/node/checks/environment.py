"""Building the environment variables and the resource limits with which an agent starts its ranks.

There are four layers, and a later one wins: the node's own variables, those forwarded from the launcher, what the
`--setup` command leaves in its shell, and the values that the user gave.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
import subprocess
from typing import Callable, NamedTuple

from ..system import strays
from ..system.private_dir import NodeError, anonymous_file
from ..system.programs import capture, which
from ..system.wording import first_few
from ..wire.spec import Setting, Spec
from . import fitting, shell_python
from .own_variables import is_set_by_launch

# The limits that `_SETUP_SCRIPT` reports, in its order, each with the unit in which bash's ulimit counts.
_LIMITS = (resource.RLIMIT_NOFILE, 1), (resource.RLIMIT_MEMLOCK, 1024), (resource.RLIMIT_STACK, 1024)
# Runs `--setup`. It reads from stdin the command, the working folder and NAME=VALUE pairs, each ended by a NUL, so
# nothing needs quoting. The pairs put the forwarded values back, since a login shell's profile resets PATH. At the end
# it writes three limits, the umask and the environment, likewise ended by NULs, to the descriptor whose number is $0.
_SETUP_SCRIPT = """
IFS= read -r -d '' _launch_setup; IFS= read -r -d '' _launch_folder
while IFS= read -r -d '' _launch_pair; do export "$_launch_pair" 2>/dev/null; done
exec </dev/null; cd "$_launch_folder" && eval "$_launch_setup" || exit
{ printf '%s\\0' "$(ulimit -n)" "$(ulimit -l)" "$(ulimit -s)" "$(umask)"; command -p env -0; } >"/proc/self/fd/$0"
"""
# Expands $_launch_value as between double quotes, and prints the result between two NULs.
_EXPAND_SCRIPT = r"""eval "_launch_value=\"$_launch_value\"" && printf '\0%s\0' "$_launch_value" """


def raise_limits() -> None:
    """Lift the soft limits that NCCL and DataLoader workers run into, as far as the user may."""
    for which_limit, wanted in ((resource.RLIMIT_NOFILE, 65536), (resource.RLIMIT_MEMLOCK, 1 << 62)):
        soft, hard = resource.getrlimit(which_limit)
        if 0 <= soft < wanted:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(which_limit, (hard if hard < wanted else wanted, hard))


class Environment(NamedTuple):
    """What `build` has made."""

    variables: dict[str, str]
    python: str  # the name or the path of the ranks' interpreter
    withheld: list[str]  # the names of the variables that the launcher has, and the ranks lack
    notes: list[str]  # remarks for the user


def build(spec: Spec, agent_id: str, show: Callable[[bytes], object]) -> Environment:
    """Return the ranks' environment. `show` gets the output of `--setup`."""
    python = spec.python
    # Not os.environ, to which Python may add LC_CTYPE: see coerce_c_locale in CPython's Include/cpython/initconfig.h.
    with open("/proc/self/environ", "rb") as file:
        env = _parse(file.read().split(b"\0"))
    forward, notes = spec.forward, []
    if not spec.inherits:
        is_alike = not (spec.sync or spec.each_host) and os.path.exists(spec.launchers_python)
        forward, kept = fitting.fit(forward, env, is_alike)
        if kept := [name for name in kept if all(name != setting.name for setting in spec.env)]:
            notes.append(
                f"it keeps its own {first_few(kept, 5)}, since yours is for another machine. --env overrides that"
            )
    env.update(forward)
    env.update({"PWD": spec.cwd, strays.VARIABLE: agent_id})
    withheld = [name for name in (*spec.not_forwarded, *spec.forward) if name not in env]
    if spec.setup:
        before, env = env, _run_setup(spec.setup, env, env if spec.inherits else forward, show, withheld)
        python = python if spec.python_given else _python_after_setup(spec, before, env)
    for setting in spec.env:
        env[setting.name] = _expanded(setting, env) if setting.expand else setting.value
    env[strays.VARIABLE] = agent_id
    env = {name: value for name, value in env.items() if not is_set_by_launch(name)}
    return Environment(env, python, [name for name in withheld if name not in env], notes)


def _python_after_setup(spec: Spec, before: dict[str, str], after: dict[str, str]) -> str:
    """Return the ranks' interpreter, from the variables before and after `--setup`."""
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := after.get(name):
            # To activate an environment that is active already only puts its folder on PATH once more.
            times = [each.get("PATH", "").split(":").count(f"{prefix}/bin") for each in (before, after)]
            if prefix != before.get(name) or times[1] > times[0]:
                return "python"
    if spec.python_follows_the_shell and (python := shell_python.find(after)) not in ("", shell_python.find(before)):
        return python
    return spec.python


def _expanded(setting: Setting, env: dict[str, str]) -> str:
    """Fill in a value's variables as a shell would.

    bash is spared only for `$NAME` and `${NAME}` of the environment. It has more of its own, such as HOSTNAME and UID.
    """
    plain = r"\$(?:(\w+)|\{(\w+)\})"  # $NAME or ${NAME}
    rest = re.sub(plain, lambda found: "" if (found[1] or found[2]) in env else "$", setting.value)
    if not re.search(r"[$`\\]", rest):
        return re.sub(plain, lambda found: env[found[1] or found[2]], setting.value)
    argv = [which("bash", env) or "/bin/bash", "--norc", "-c", _EXPAND_SCRIPT]
    status, text = capture(argv, {**env, "_launch_value": setting.value}, timeout=60)
    messages, *values = text.split("\0")
    if status or len(values) < 2:
        why = "".join(messages.strip().splitlines()[-1:]).rpartition(": ")[2] or "it took too long"
        raise NodeError(f"bash cannot fill in the value of {setting.name}: {why}", "Correct it in .deepspeed_env.")
    return values[0]


def _run_showing_output(
    argv: list[str], env: dict[str, str], stdin: bytes, keep: int, show: Callable[[bytes], object]
) -> int:
    """Run a helper, show its output as it comes, and return its status. It inherits the descriptor `keep`."""
    with open(anonymous_file(stdin), "rb") as given, open(anonymous_file(), "rb") as output:
        process = subprocess.Popen(
            argv, env=env, stdin=given, stdout=output, stderr=output, pass_fds=(keep,), start_new_session=True
        )
        shown, status = 0, None
        while status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(0.05)
            size = os.fstat(output.fileno()).st_size  # read only this far: a daemon may go on writing for ever
            while shown < size and (data := os.pread(output.fileno(), min(size - shown, 1 << 16), shown)):
                shown += len(data)
                show(data)
        return status


def _parse(pairs: list[bytes]) -> dict[str, str]:
    return {name: value for name, equals, value in (os.fsdecode(p).partition("=") for p in pairs) if name and equals}


def _run_setup(
    setup: str, env: dict[str, str], restore: dict[str, str], show: Callable[[bytes], object], withheld: list[str]
) -> dict[str, str]:
    """Run `--setup` in a login shell, and return the environment that it leaves.

    The shell's limits and umask are taken over by this process. The variables in `restore` are set again after the
    shell's profile has run. `withheld` names the launcher's variables that `env` lacks.
    """
    records = [setup, env["PWD"], *(f"{name}={value}" for name, value in restore.items())]
    text = ""

    def pass_on(data: bytes) -> None:
        nonlocal text
        # bash begins its errors with $0, which is the descriptor's number here, as in "7: line 3: ". Cut that off.
        data = re.sub(rb"(?m)^%d: (eval: )?line \d+: " % result.fileno(), b"", data)
        text = (text + os.fsdecode(data))[-4096:]
        show(data)

    with open(anonymous_file(), "rb") as result:
        argv = [which("bash", env) or "/bin/bash", "-l", "-c", _SETUP_SCRIPT, str(result.fileno())]
        status = _run_showing_output(argv, env, os.fsencode("\0".join(records) + "\0"), result.fileno(), pass_on)
        fields = result.read().split(b"\0")
    if text and not text.endswith("\n"):
        show(b"\n")
    if not status and len(fields) < 5:  # the script reports three limits, the umask, and then the variables
        raise NodeError("--setup ended its shell, so its environment is lost", "Take the exit or exec out of it.")
    if status:
        last = text.strip().splitlines()[-1][:200] if text.strip() else "it printed nothing"
        fix = "Try it on that host, in `bash -l`."
        for name in set(withheld).intersection(re.findall(r"(\w+): ", last)):  # as in "NAME: unbound variable"
            fix = f"Your shell has {name}, and launch does not send it unasked. Add --env {name}."
        raise NodeError(f"--setup ended with status {status}: {last}", fix)
    for (limit, unit), value in zip(_LIMITS, fields):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(limit, (int(value) * unit if value.isdigit() else -1, resource.getrlimit(limit)[1]))
    os.umask(int(fields[3], 8))
    return {**_parse(fields[4:]), "PWD": env["PWD"]}
