"""Real processes and real hosts, for the tests and for the scripts that measure."""

import ast
import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
PROGRAMS = ":".join(filter(None, (os.environ.get("TEST_PROGRAMS"), str(BIN))))  # such as another ssh
LAUNCH = str(BIN / "launch")
EXAMPLES = ROOT / "examples"
# `wait_for` asks twice. --prepare's tracer looks at a path just before the call does, and so could note a file as
# missing which that very call finds. The work would then rightly be redone.
PRELUDE = """\
import json, os, signal, subprocess, sys, time
RANK, ATTEMPT = int(os.environ.get("RANK", -1)), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
def wait_for(name):
    while not (os.path.exists(name) and os.path.exists(name)): time.sleep(0.02)
def touch(name): open(name, "a").close()
"""
# By default, the idle threads of OpenMP and OpenBLAS spin, on cores that other ranks are waiting for.
NO_SPINNING = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}
_serial = itertools.count()

# nohup and a shell's & ignore these, and the commands under test would inherit that. A handler is not inherited.
for _number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(_number) == signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)


def wait_until(condition, what="a condition", timeout=90, costly=False):
    """A `costly` condition is checked ever less often, so it must be one that stays true."""
    began = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - began
        if waited > timeout:
            raise AssertionError(f"timed out waiting for {what() if callable(what) else what}")
        time.sleep(max(0.02, min(waited / 4, 2, timeout - waited)) if costly else 0.02)
    return found


def proc(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes().decode(errors="replace")
    except OSError:
        return ""


def parent_of(pid):
    return int((proc(pid, "stat").rpartition(")")[2].split() or [0, 0])[1])


def state_of(pid):
    return proc(pid, "stat").rpartition(")")[2][1:2]


def pids():
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children_of(parent):
    return [pid for pid in pids() if parent_of(pid) == parent]


class Process:
    """A command whose output goes to files, so that it can be watched while it runs."""

    def __init__(self, argv, place, env, wrapped, **popen):
        self._base = place.path / f".process-{next(_serial)}"
        self.report_path = self._base.with_suffix(".json")
        argv = [str(self.report_path) if word is REPORT else word for word in argv]
        self._wrapped = wrapped
        with open(f"{self._base}.out", "wb") as out, open(f"{self._base}.err", "wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **popen}
            self.popen = subprocess.Popen(argv, cwd=place.path, env=env, start_new_session=True, **streams)

    @property
    def pid(self):
        """The command's own id as we see it: on a host, it is a child of nsenter."""
        return wait_until(lambda: children_of(self.popen.pid), "its start")[0] if self._wrapped else self.popen.pid

    @property
    def raw(self):
        return Path(f"{self._base}.out").read_bytes()

    @property
    def out(self):
        return self.raw.decode(errors="replace")

    @property
    def err(self):
        return Path(f"{self._base}.err").read_text(errors="replace")

    @property
    def report(self):
        return json.loads(self.report_path.read_text())

    @property
    def verdict(self):
        return self.report["verdict"]

    def __str__(self):
        return f"status {self.popen.poll()}\n--- stdout\n{self.out[-3000:]}\n--- stderr\n{self.err[-7000:]}"

    def signal(self, number):
        os.kill(self.pid, number)

    def sees(self, text, count=1, timeout=120):
        def seen():
            ended = self.popen.poll() is not None
            found = (self.out + self.err).count(text) >= count
            assert found or not ended, f"it ended without {count} x {text!r}: {self}"
            return found

        wait_until(seen, lambda: f"{count} x {text!r}: {self}", timeout)
        return self

    def wait(self, timeout=240):
        wait_until(lambda: self.popen.poll() is not None, lambda: f"its end: {self}", timeout)
        return self.popen.returncode

    def ends(self, status=0, timeout=240):
        assert self.wait(timeout) == status, f"expected status {status}, got {self}"
        return self

    def said(self):
        """Return what each rank printed as JSON."""
        lines = re.findall(r'^\[[^]]*:(\d+)\] (\{".*\}|\[.*\])$', self.out, re.M)
        return {int(rank): json.loads(text) for rank, text in lines}


REPORT = object()


class Place:
    """A folder in which commands run on this machine, and that knows which processes came from it."""

    def __init__(self):
        self.path = Path(tempfile.mkdtemp(prefix="launch-test-", dir="/var/tmp"))  # hosts have their own /tmp
        self._started = []
        kept = ("HOME", "LANG", "LD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHON_TEST_QUICK_TORCH")
        self.env = {name: os.environ[name] for name in (*kept, *NO_SPINNING) if name in os.environ}
        self.env |= {
            "PATH": f"{PROGRAMS}:/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin",
            "XDG_STATE_HOME": str(self.path / ".state"),
            "LAUNCH_NODE_DIR": str(self.path / ".node"),
            "PYTHON_TEST_MARK": str(self.path),  # of a family that is forwarded
        }

    def __truediv__(self, name):
        return self.path / name

    def write(self, name, text, executable=False):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(0o755 if executable else 0o644)
        return name

    def script(self, text, name="train.py"):
        return self.write(name, PRELUDE + textwrap.dedent(text).lstrip("\n"))

    def enter(self, host):
        return []

    def spawn(self, *argv, env=None, host="head", **popen):
        prefix = self.enter(host)
        argv = [word if word is REPORT or isinstance(word, bytes) else str(word) for word in argv]
        self._started.append(Process([*prefix, *argv], self, {**self.env, **(env or {})}, bool(prefix), **popen))
        return self._started[-1]

    def start(self, *args, **options):
        """Start `launch`, with a report."""
        own = args[0] in ("run", "torchrun", "deepspeed", "accelerate", "sbatch", "check")
        return self.spawn(LAUNCH, *args[:own], "--report", REPORT, *args[own:], **options)

    def launch(self, *args, status=0, **options):
        return self.start(*args, **options).ends(status)

    def command(self, *args, status=0, **options):
        return self.spawn(LAUNCH, *args, **options).ends(status)

    def python(self, text, status=0, **options):
        return self.spawn(sys.executable, self.script(text, f"main{next(_serial)}.py"), **options).ends(status)

    def broken_launch(self, file, function):
        """Return the command of a copy of launch, in which a function raises while the file `broken` exists."""
        shutil.copytree(ROOT / "launcher", self / "copy/launcher")
        path = self / "copy/launcher" / file
        tree = ast.parse(path.read_text())
        [target] = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) and each.name == function]
        target.body[:0] = ast.parse(f"if __import__('os').path.exists({str(self / 'broken')!r}): {{}}['bug']").body
        path.write_text(ast.unparse(tree))
        return "env", f"PYTHONPATH={self / 'copy'}", sys.executable, "-m", "launcher"

    def processes(self):
        mark = f"PYTHON_TEST_MARK={self.path}\0"
        return {pid: proc(pid, "cmdline").replace("\0", " ") for pid in pids() if mark in proc(pid, "environ")}

    def rank_pid(self, rank):
        """Find a rank among the job's processes: the one whose parent is no rank."""

        def is_rank(pid):
            return f"\0RANK={rank}\0" in "\0" + proc(pid, "environ")

        return wait_until(lambda: [p for p in self.processes() if is_rank(p) and not is_rank(parent_of(p))], "it")[0]

    def assert_clean(self, timeout=0):
        left = self.processes
        wait_until(lambda: not left(), lambda: f"no process to be left: {left()}", timeout, costly=True)

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self._started:
            process.popen.kill()
            process.popen.wait()
        shutil.rmtree(self.path, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def why_no_cluster(slurm=False, sge=False, needs=()):
    """Say why this machine cannot start such a cluster, if it cannot. `needs` names more programs."""
    tools = ["ip", "sshd", "nsenter", "nft", *needs]
    tools += ["slurmctld", "slurmd", "munged"] * slurm + ["sge_qmaster", "sge_execd", "qrsh"] * sge
    missing = [tool for tool in tools if not shutil.which(tool, path=os.environ["PATH"] + ":/usr/sbin:/sbin")]
    if os.geteuid():
        return "test hosts need root"
    return f"test hosts need {', '.join(missing)}" if missing else None


class Cluster(Place):
    """The same, with commands run on `head` or another host of a cluster of its own."""

    def __init__(self, nodes, slurm=False, slurm_conf="", sge=False, sshd_conf=""):
        super().__init__()
        del self.env["LAUNCH_NODE_DIR"]
        self.name = f"t{os.getpid()}x{next(_serial)}"
        self.state = Path("/var/lib/test-cluster") / self.name
        self._control = {"PATH": self.env["PATH"], "CLUSTER": self.name, "SLURM_EXTRA": slurm_conf}
        # A lead must not write to the real home.
        self._control["SSHD_EXTRA"] = f"SetEnv XDG_STATE_HOME=/run/state\n{sshd_conf}"
        self._inits = {}
        try:
            self._start(nodes, slurm, sge)
        except BaseException:
            self.close()
            raise

    def _start(self, nodes, slurm, sge):
        """Slurm 24.11's daemons have, very rarely, not come up. That is before launch is involved."""
        argv = [ROOT / "scripts/cluster", "up", str(nodes), *["--slurm"] * slurm, *["--sge"] * sge]
        if subprocess.run(argv, env=self._control, check=not slurm).returncode:
            warnings.warn("the test cluster's Slurm did not come up, and is started again", stacklevel=1)
            self.control("down")
            subprocess.run(argv, env=self._control, check=True)

    def control(self, *words):
        argv = [ROOT / "scripts/cluster", *map(str, words)]
        return subprocess.run(argv, env=self._control, check=True, stdout=subprocess.PIPE, text=True).stdout

    def init(self, host):
        if host not in self._inits:
            self._inits[host] = children_of(int((self.state / f"{host}.pid").read_text()))[0]
        return self._inits[host]

    def enter(self, host):
        return [shutil.which("nsenter"), "-t", str(self.init(host)), "-m", "-u", "-n", "-p", f"--wdns={self.path}"]

    def address(self, host):
        return f"10.77.0.{host.removeprefix('node')}"

    def pids_on(self, host):
        network, found = os.readlink(f"/proc/{self.init(host)}/ns/net"), []
        for pid in pids():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == network:
                    found.append(pid)
        return found

    def sh(self, host, script):
        return self.spawn("bash", "-ec", script, host=host).ends().out

    def sshd(self, host):
        return next(pid for pid in children_of(self.init(host)) if "sshd" in proc(pid, "cmdline"))

    def ssh_to(self, host):
        found = (pid for pid in self.pids_on("head") if f"\0--\0{host}\0" in proc(pid, "cmdline"))
        return next(found, None)

    def mute(self, host):
        """Drop what a host says to `head`, but not its bare acknowledgements: it goes on hearing."""
        rule = f"ip saddr {self.address(host)} meta length gt 80 drop"
        self.sh("head", f"nft 'table ip mute {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}'")

    def freezable(self, *hosts):
        """Mount `backing` at `nfs` on these hosts, and return the file whose existence makes that hang."""
        for name in ("backing", "nfs"):
            (self / name).mkdir()
        for host in hosts:
            folders = (self / name for name in ("backing", "nfs", "frozen"))
            self.spawn(sys.executable, ROOT / "tests/support/freezing_fs.py", *folders, host=host)
            wait_until(lambda host=host: str(self / "nfs") in proc(self.init(host), "mounts"), "the mount")
        return self / "frozen"

    def own_hosts_file(self, host, text):
        self.write(f".hosts-{host}", text)
        self.sh(host, f"mount --bind .hosts-{host} /etc/hosts")

    def assert_clean(self, timeout=15):
        """sshd takes a moment to notice that a session is over."""

        def left():
            return [line for line in self.control("ps").splitlines() if "freezing_fs.py" not in line]

        wait_until(lambda: not left(), lambda: f"no process to be left: {left()}", timeout, costly=True)

    def close(self):
        self.control("down")
        super().close()
