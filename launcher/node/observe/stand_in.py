"""Running a program that cannot work under the tracer outside of it, so that the watched command notices nothing.

A traced process gains no rights from a setuid program, such as sudo or Apptainer's starter, and a debugger cannot trace
it a second time. The filter cannot be taken off either. So the process executes a *stand-in* in the program's place.
That hands its descriptors to a *runner*, which the tracer has forked and which has no filter. The runner starts the
real program. The stand-in passes signals on to it, and ends as it did.
"""

from __future__ import annotations

import array
import contextlib
import fcntl
import functools
import os
import re
import resource
import select
import signal
import socket
import stat
import struct
import sys

from ..location import ENTRY
from ..system import procs
from .tracee import Tracee

_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_PASSED_ON = (*procs.STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_MOST_DESCRIPTORS = 253  # in one message: SCM_MAX_FD in unix(7)
_RED_ZONE = 128  # bytes below the stack pointer that x86-64 code may be using


def _status(tid: int | str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+):[ \t]*(.*)", procs.read_text(f"/proc/{tid}/status")))


def _namespaces(tid: int | str) -> list[str]:
    return [procs.read_link(f"/proc/{tid}/ns/{kind}") for kind in ("mnt", "net", "pid", "user")]


def why_needed(thread: Tracee, path: str) -> str:
    """Say what keeps a program from working under the tracer, or return ""."""
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode):
        return ""
    if found.st_mode & (stat.S_ISUID | stat.S_ISGID) or _has_capabilities(path):
        status = _status(thread.tid)
        user, group = int(status["Uid"].split()[1]), int(status["Gid"].split()[1])
        if found.st_mode & stat.S_ISUID:
            gains = found.st_uid != user
        else:
            gains = found.st_gid != group if found.st_mode & stat.S_ISGID else user != 0
        # If this process has given up such rights too, the command would not have had them anyway.
        if gains and status.get("NoNewPrivs") != "0" and _status("self").get("NoNewPrivs") != "1":
            return "is setuid"
    return "is a debugger" if _calls_ptrace(path, found.st_mtime_ns) else ""


def _has_capabilities(path: str) -> bool:
    try:
        return bool(os.getxattr(path, "security.capability"))
    except OSError:
        return False


@functools.lru_cache(maxsize=None)
def _calls_ptrace(path: str, _modified: int) -> bool:
    """Tell whether a program takes ptrace from the C library. Such names are near the start of the file."""
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"\x7fELF" and b"\0ptrace\0" in file.read(256 << 10)
    except OSError:
        return False


# In the tracer


def take_over(thread: Tracee, path: str, argv_at: int, environment_at: int) -> bool:
    """Turn the execve that a thread is entering into one of the stand-in. Return False if no runner could equal it."""
    status, own = _status(thread.tid), _status("self")
    if _namespaces(thread.tid) != _namespaces("self") or any(
        status[key] != own[key] for key in ("Uid", "Gid", "Groups")
    ):
        return False
    argv, variables = (list(map(thread.string, thread.pointers(at))) for at in (argv_at, environment_at))
    name = f"launch-{os.urandom(12).hex()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("\0" + name)
        listener.listen(1)
        if not (child := os.fork()):
            try:
                if not os.fork():  # the agent adopts it, and so ends it with the command's other processes
                    _run_for(listener, status, path, argv, dict(text.partition(b"=")[::2] for text in variables))
            finally:
                os._exit(0)
        os.waitpid(child, 0)

    top, pointers = thread.stack_pointer() - _RED_ZONE, []
    for word in map(os.fsencode, (sys.executable, "-IS", ENTRY, "stand-in", name)):
        top -= len(word) + 1
        thread.write(top, word + b"\0")
        pointers.append(top)
    table = struct.pack(f"{len(pointers) + 1}Q", *pointers, 0)
    top = (top - len(table)) // 8 * 8
    thread.write(top, table)
    thread.set_arguments(pointers[0], top)
    return True


# In the runner


def _run_for(
    listener: socket.socket, status: dict[str, str], path: str, argv: list[bytes], env: dict[bytes, bytes]
) -> None:
    """Wait for the stand-in, run the program as it would have, and tell it the exit status."""
    os.closerange(3, listener.fileno())
    os.closerange(listener.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    while True:
        link = listener.accept()[0]
        pid = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        if pid == int(status["Tgid"]):
            break
        link.close()
    numbers, [(_, _, rights)], _, _ = link.recvmsg(4096, socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS))
    fds = dict(zip(array.array("i", numbers), array.array("i", rights)))
    if not (program := os.fork()):
        try:
            _become_like(pid, status, fds)
            os.execve(path, argv, env)
        except OSError as error:
            os.write(2, os.fsencode(f"{path}: {error.strerror}\n"))
        finally:
            os._exit(126)
    for fd in fds.values():
        os.close(fd)
    while not (ended := os.waitpid(program, os.WNOHANG))[0]:
        if select.select([link], [], [], 0.01)[0]:
            number = link.recv(1)
            procs.send([program], number[0] if number else signal.SIGKILL)
            if not number:
                return
    link.send(str(procs.returncode(ended[1])).encode())


def _become_like(pid: int, status: dict[str, str], fds: dict[int, int]) -> None:
    """Take on what a program inherits. `fds` maps each of the stand-in's descriptors to our copy of it."""
    os.chdir(f"/proc/{pid}/cwd")
    os.umask(int(status["Umask"], 8))
    os.sched_setaffinity(0, os.sched_getaffinity(pid))
    os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, pid))
    out_of_the_way = {number: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(fds) + 1) for number, fd in fds.items()}
    for fd in {0, 1, 2, *fds.values()}:
        os.close(fd)
    for number, fd in out_of_the_way.items():
        os.dup2(fd, number)
    for limit in range(resource.RLIMIT_RTTIME + 1):
        resource.setrlimit(limit, resource.prlimit(pid, limit))
    ignored, blocked = (int(status[key], 16) << 1 for key in ("SigIgn", "SigBlk"))
    for number in _CATCHABLE:
        signal.signal(number, signal.SIG_IGN if ignored >> number & 1 else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [number for number in _CATCHABLE if blocked >> number & 1])


# In the stand-in


def main() -> None:
    fds = array.array(
        "i", (fd for fd in map(int, os.listdir("/proc/self/fd")) if os.path.lexists(f"/proc/self/fd/{fd}"))
    )
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect("\0" + sys.argv[1])
    link.sendmsg([fds.tobytes()], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)])
    for fd in fds:  # or a reader would not see the program close its end of a pipe
        os.close(fd)

    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(OSError):
            link.send(bytes([number]))

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    returncode = int(link.recv(16) or -signal.SIGKILL)
    if returncode < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -returncode in _CATCHABLE:
            signal.signal(-returncode, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.kill(os.getpid(), -returncode)
    os._exit(returncode)
