"""The checks that an agent adds for `--detach`, with which a job goes on after the user has logged out.

systemd-logind must not kill the user's processes at logout. The first host also needs a Python 3.10 or later for the
lead, the controller that takes the job over.
"""

from __future__ import annotations

import glob
import os
import pwd
import sys

from ..system import procs, programs
from ..system.private_dir import NodeError

_NEW_ENOUGH = "import sys; sys.exit(sys.version_info < (3, 10))"
_LOGIND_FOLDERS = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")


def python_for_the_lead(ranks_python: str) -> str:
    """Return the path of a Python 3.10 or later, or "" if none is found."""
    if sys.version_info >= (3, 10):
        return sys.executable
    env = dict(os.environ)
    others = (programs.which(f"python3.{minor}", env) for minor in range(10, 20))
    for python in filter(None, (ranks_python, *others)):
        if programs.capture([python, "-I", "-S", "-c", _NEW_ENOUGH], env, timeout=20)[0] == 0:
            return python
    return ""


def check_logout() -> None:
    """Raise NodeError if this user's processes are killed at logout."""
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return
    if kills_at_logout(_logind_settings(), user):
        fix = f"Have KillExcludeUsers={user} put in /etc/systemd/logind.conf, or run without --detach."
        raise NodeError("it kills your processes when you log out, so a detached job cannot run there", fix)


def kills_at_logout(settings: dict[str, str], user: str) -> bool:
    """Tell whether logind kills a user's processes at logout, by the rules in logind.conf(5).

    Lingering does not help: it keeps the user's services, not a login's processes.
    """
    if user in (settings.get("KillExcludeUsers") or "root").split():
        return False
    if only := settings.get("KillOnlyUsers", "").split():
        return user in only
    return settings.get("KillUserProcesses", "").lower() in ("yes", "y", "true", "t", "on", "1")


def _logind_settings() -> dict[str, str]:
    """Return logind's settings.

    logind itself is asked, since its defaults depend on how it was built. If it does not answer, its files are read.
    """
    env = dict(os.environ)
    loginctl = programs.which("loginctl", env)
    status, text = programs.capture([loginctl, "show-session"], env, timeout=5) if loginctl else (1, "")
    if status:
        # Of two drop-in files with one name, the one in the later folder wins.
        drop_ins = {
            os.path.basename(path): path for top in _LOGIND_FOLDERS for path in glob.glob(top + "/logind.conf.d/*.conf")
        }
        text = "\n".join(
            map(procs.read_text, ["/etc/systemd/logind.conf", *map(drop_ins.__getitem__, sorted(drop_ins))])
        )
    pairs = (line.partition("=") for line in text.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}
