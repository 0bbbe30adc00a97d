"""Starting an agent: here from this package, and elsewhere from a copy of `node/` that goes over stdin."""

from __future__ import annotations

import os
import sys

from .. import node
from ..job import Job

_NODE = os.path.dirname(node.__file__)
LOCAL_COMMAND = [sys.executable, "-I", "-S", os.path.join(_NODE, "entry.py"), "guardian"]
NO_PYTHON = "launch-agent: no Python"
# The same for every job. It has no newline, backslash, ! or single quote, so every login shell can pass it to sh.
REMOTE_SCRIPT = (
    'IFS= read -r a; IFS= read -r b; IFS= read -r l; [ -z "$l" ] || export LD_LIBRARY_PATH="$l"; '
    'for p in "$a" "$b" python3 python; do command -v "$p" >/dev/null && [ -x "$(command -v "$p")" ] '
    '&& exec "$p" -I -S '
    '-c "import sys; i = sys.stdin.buffer; exec(i.read(int(i.readline())))"; done; '
    f'echo "{NO_PYTHON}" >&2; exit 127'
)


def _read(folder: str, prefix: str) -> dict[str, bytes]:
    files = {}
    for name in sorted(name for name in os.listdir(folder) if name.endswith(".py")):
        with open(os.path.join(folder, name), "rb") as file:
            files[prefix + name] = file.read()
    return files


def preamble(job: Job, settings: dict[str, str] | None = None) -> bytes:
    """Return what REMOTE_SCRIPT reads: interpreters to try, a library path, then the program that starts the agent."""
    import hashlib

    files = _read(_NODE, "node/")
    if callable(job.target) or callable(job.prepare):
        import cloudpickle

        files.update(_read(os.path.dirname(cloudpickle.__file__), "carried/cloudpickle/"))
    digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
    settings = dict(settings or {})
    if "LAUNCH_NODE_DIR" in os.environ:
        settings["LAUNCH_NODE_DIR"] = os.environ["LAUNCH_NODE_DIR"]
    program = files["node/home.py"] + f"\nboot({digest!r}, {files!r}, {settings!a})\n".encode()
    # The ranks' interpreter may exist only after --setup, so the agent takes any.
    lines = [sys.executable, job.interpreter if "/" in job.interpreter else "", os.environ.get("LD_LIBRARY_PATH", "")]
    return os.fsencode("".join(line.replace("\n", "") + "\n" for line in lines) + f"{len(program)}\n") + program
