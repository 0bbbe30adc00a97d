"""Watching a `--prepare` command changes nothing that it does, and what cannot be watched is redone each time."""

import http.server
import os
import socket
import socketserver
import subprocess
import threading

import pytest
from harness import LAUNCH
from preprocessing import Project

REDONE_EACH_TIME = "preprocessing is redone each time, since launch cannot see what it reads"

SHOWS_ITSELF = """
import json, os, signal, subprocess, sys, threading, traceback
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
missed = sum(not os.path.exists(f"./{'./' * (n % 500)}show.py") for n in range(2000))
signal.setitimer(signal.ITIMER_REAL, 0)
try: os.environ["NO_SUCH"]
except KeyError: error = traceback.format_exc()
child = subprocess.Popen(["sleep", "99"])
states = []
for number in (signal.SIGSTOP, signal.SIGCONT, signal.SIGTERM):
    child.send_signal(number)
    states.append(os.waitpid(child.pid, os.WUNTRACED | os.WCONTINUED)[1])
variables = {name: value for name, value in os.environ.items() if "PYTHON" in name or name.startswith("_LAUNCH")}
print(missed, error, states, variables, sys.path, os.open("/", 0))
print(getattr(sys.modules.get("sitecustomize"), "__file__", None), [name for name in sys.modules if "launch" in name])
print(*(line for line in open("/proc/self/status") if line.startswith(("SigIgn", "SigBlk"))), flush=True)
threading.Thread(target=os.execvp, args=("echo", ["echo", "by a thread"])).start()
"""


def test_the_command_does_what_it_does_unwatched(here):
    here.write("show.py", SHOWS_ITSELF)
    here.write("own/sitecustomize.py", "print('its own sitecustomize')")
    here.write("run.sh", "python show.py; PYTHONPATH=own python show.py; PYTHONPATH= python show.py; yes | head -1")
    plain = here.spawn("sh", "run.sh", env={"PYTHONUNBUFFERED": "1"}).ends().out
    words = "--prepare", "sh run.sh", "--prepare-dir", "c", "--prepare-only", "--no-prefix", "--no-freeze"
    watched = here.launch(*words, env={"PYTHONUNBUFFERED": "1"})
    assert watched.out == plain
    assert plain.count("by a thread") == 3
    assert "warning" not in watched.err


def built(place, name, source, *flags):
    subprocess.run(["gcc", "-xc", "-o", place / name, *flags, "-"], input=source, text=True, check=True)


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
FORBIDS_PTRACE = """
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int count, char **words) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ptrace, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    struct sock_fprog program = {4, code};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) || execvp(words[1], words + 1);
}
"""


@pytest.mark.slow
def test_without_ptrace_it_is_redone_each_time_unless_its_inputs_are_named(here):
    built(here, "no-ptrace", FORBIDS_PTRACE)
    here.write("corpus/a", "")
    project = Project(here)
    project.start = lambda *more: here.spawn("./no-ptrace", LAUNCH, "--prepare-only", *project.words, *more)
    for _ in range(2):
        assert project.redone()
        assert project.said.count("redone") == 1
        assert (
            f"{REDONE_EACH_TIME} (ptrace is not allowed here). Name what it reads with --prepare-input" in project.said
        )
    project.words += ("--prepare-input", "corpus")
    assert project.is_redone_since("--prepare-input corpus is new")
    assert project.is_skipped()
    assert "warning" not in project.said
    here.write("corpus/b", "")
    project.edit("mk.py")
    assert project.is_redone_since("mk.py and the files in corpus changed")
    (here / "c/shards/0.bin").unlink()
    assert project.is_redone_since("c/shards/0.bin vanished")


@pytest.mark.slow
@needs_root
def test_a_setuid_program_keeps_its_rights_and_all_that_it_inherits(here):
    source = """
        #include <signal.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include <sys/stat.h>
        #include <unistd.h>
        int main(int count, char **words) {
            char line[99];
            dprintf(5, "%d %s %s %s %o %s", geteuid(), words[1], getenv("A"), getcwd(0, 0), umask(0),
                    fgets(line, 99, stdin));
            return words[1][0] == 'k' ? raise(SIGUSR1) : 3;
        }
    """
    built(here, "suid", source)
    os.chown(here / "suid", 65534, 65534)
    (here / "suid").chmod(0o4755)
    here.write(
        "run.sh", "echo once; cd /; umask 27; for w in exit kill; do echo in | A=a $OLDPWD/suid $w 5>&1; echo $?; done"
    )
    # Without this capability, root is as any user to seccomp, and so has to give up setuid.
    as_a_user = "setpriv", "--bounding-set", "-sys_admin"
    words = "--prepare", "bash run.sh", "--prepare-dir", "c", "--prepare-only", "--no-prefix"
    job = here.spawn(*as_a_user, LAUNCH, *words).ends()
    assert job.out == "once\n65534 exit a / 27 in\n3\n65534 kill a / 27 in\n138\n"
    assert f"{REDONE_EACH_TIME} (it runs suid, which is setuid)" in job.err
    here.assert_clean()


@pytest.mark.slow
def test_a_debugger_works(here):
    source = """
        #include <sys/ptrace.h>
        int main() { return ptrace(PTRACE_TRACEME, 0, 0, 0) != 0; }
    """
    built(here, "debugger", source)
    project = Project(here, work="subprocess.run('./debugger', check=True)")
    assert project.redone()
    assert (here / "runs").read_text() == "x"
    assert f"{REDONE_EACH_TIME} (it runs debugger, which is a debugger)" in project.said


@pytest.mark.slow
def test_a_command_that_calls_ptrace_itself_starts_over_unwatched(here):
    work = """
import ctypes
if not (child := os.fork()): os._exit(ctypes.CDLL(None).ptrace(0, 0, 0, 0) != 0)
assert os.waitpid(child, 0)[1] == 0
"""
    project = Project(here, work=work)
    assert project.redone()
    assert "starts over unwatched" in project.said
    assert project.redone()
    assert "starts over" not in project.said
    assert REDONE_EACH_TIME in project.said
    assert (here / "runs").read_text() == "xxx"
    here.assert_clean()


class Answers(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"corpus")

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_download_counts_as_fixed_and_a_daemon_as_unseen(here):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Answers) as server, socket.socket(socket.AF_UNIX) as daemon:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_address[1]
        daemon.bind(str(here / "daemon"))
        daemon.listen()
        own = f"""
import multiprocessing, socket, urllib.request
open("c/corpus", "wb").write(urllib.request.urlopen("http://127.0.0.1:{port}/").read())
with socket.create_server(("127.0.0.1", 0)) as own: socket.create_connection(own.getsockname()).send(b"mine")
multiprocessing.get_context("fork").Manager().list([1])
"""
        project = Project(here, work=own)
        assert project.redone()
        assert project.is_skipped()
        for work, peer in (
            (f"socket.create_connection(('127.0.0.1', {port})).send(b'read corpus')", f"127.0.0.1, port {port}"),
            ("socket.socket(socket.AF_UNIX).connect('daemon')", "the daemon at daemon"),
        ):
            project = Project(here, work=f"import socket; {work}")
            assert project.redone()
            assert f"{REDONE_EACH_TIME} (it talks to {peer})" in project.said
        assert project.redone()
        server.shutdown()


def test_what_outlives_the_command_can_still_open_files(here):
    late = "while kill -0 $$ 2>/dev/null; do :; done; cat raw.txt >c/late"
    here.write("raw.txt", "a")
    words = "--prepare", f"bash -c '({late}) &'", "--prepare-dir", "c", "--prepare-only"
    here.launch(*words)
    assert (here / "c/late").read_text() == "a"
    here.write("raw.txt", "b")
    assert "since raw.txt changed" in here.launch(*words).err
    here.assert_clean()


@pytest.mark.torch
def test_torchs_store_is_no_daemon(here):
    """It listens through libuv, which waits for its sockets by io_uring where the kernel allows that."""
    project = Project(here, work="import torch.distributed as d; d.TCPStore('127.0.0.1', 0, 1, True).set('a', 'b')")
    assert project.redone()
    assert project.is_skipped()


@pytest.mark.slow
@pytest.mark.parametrize(("file", "function"), [("observe/file_calls.py", "on_call"), ("prepare/facts.py", "write")])
def test_a_bug_in_the_watching_costs_only_the_next_skip(here, file, function):
    launch = here.broken_launch(f"node/{file}", function)
    project = Project(here)
    project.start = lambda: here.spawn(*launch, "--prepare-only", *project.words)
    assert project.redone()
    (here / "broken").touch()
    project.edit("mk.py")
    assert project.redone()
    assert "KeyError" in project.said
    assert project.redone()
