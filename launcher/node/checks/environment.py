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
from typing import Callable

from ..system import strays
from ..system.private_dir import NodeError, anonymous_file
from ..system.programs import capture, which
from ..wire.spec import Setting, Spec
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


def build(spec: Spec, agent_id: str, show: Callable[[bytes], object]) -> tuple[dict[str, str], str]:
    """Return the environment, and the name of the ranks' interpreter. `show` gets the output of `--setup`."""
    python = spec.python
    # Not os.environ, to which Python may add LC_CTYPE: see coerce_c_locale in CPython's Include/cpython/initconfig.h.
    with open("/proc/self/environ", "rb") as file:
        env = _parse(file.read().split(b"\0"))
    forward = spec.forward
    if not spec.inherits and (spec.sync or spec.each_host or not os.path.exists(spec.launchers_python)):
        forward = _for_another_machine(forward, env)
    env.update(forward)
    env.update({"PWD": spec.cwd, strays.VARIABLE: agent_id})
    if spec.setup:
        before, env = env, _run_setup(spec.setup, env, env if spec.inherits else forward, show)
        activated = any(env.get(name, "") not in ("", before.get(name)) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
        python = "python" if activated and not spec.python_given else python
    for setting in spec.env:
        env[setting.name] = _expanded(setting, env) if setting.expand else setting.value
    env[strays.VARIABLE] = agent_id
    return {name: value for name, value in env.items() if not is_set_by_launch(name)}, python


def _for_another_machine(forward: dict[str, str], own: dict[str, str]) -> dict[str, str]:
    """Fit the forwarded variables to a host that is not set up like the launching machine.

    A laptop's /usr/bin must not hide the Python that a rented machine has first on its PATH. Nor may the laptop's
    virtual or conda environment, where the host lacks it, hide the host's own.
    """
    fitted = dict(forward)
    if "PATH" in forward and "PATH" in own:
        own_folders = set(map(os.path.realpath, own["PATH"].split(":")))
        extra = [folder for folder in forward["PATH"].split(":") if os.path.realpath(folder) not in own_folders]
        fitted["PATH"] = ":".join([*extra, own["PATH"]])
    for folder_variable, prefix in (("VIRTUAL_ENV", "VIRTUAL_ENV"), ("CONDA_PREFIX", "CONDA_")):
        if folder_variable in forward and not os.path.isdir(forward[folder_variable]):
            fitted = {name: value for name, value in fitted.items() if not name.startswith(prefix)}
    return fitted


def _expanded(setting: Setting, env: dict[str, str]) -> str:
    """Fill in a value's variables as a shell would. bash is started only for more than `$NAME` and `${NAME}`."""
    plain = r"\$(?:(\w+)|\{(\w+)\})"  # $NAME or ${NAME}
    if not re.search(r"[$`]", re.sub(plain, "", setting.value)) and "\\$" not in setting.value:
        return re.sub(plain, lambda found: env.get(found[1] or found[2], ""), setting.value)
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
    setup: str, env: dict[str, str], restore: dict[str, str], show: Callable[[bytes], object]
) -> dict[str, str]:
    """Run `--setup` in a login shell, and return the environment that it leaves.

    The shell's limits and umask are taken over by this process. The variables in `restore` are set again after the
    shell's profile has run.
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
        raise NodeError(f"--setup ended with status {status}: {last}", "Try it on that host, in `bash -l`.")
    for (limit, unit), value in zip(_LIMITS, fields):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(limit, (int(value) * unit if value.isdigit() else -1, resource.getrlimit(limit)[1]))
    os.umask(int(fields[3], 8))
    return {**_parse(fields[4:]), "PWD": env["PWD"]}
