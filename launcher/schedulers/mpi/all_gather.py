"""Letting the tasks of one mpirun tell each other something, without linking to MPI.

No variable tells a task where the others run. But every mpirun offers its tasks a small key-value store, by which an
MPI library sets itself up. Hydra (MPICH, Intel MPI, MVAPICH) speaks PMI-1 on an inherited socket, and Open MPI speaks
PMIx. Each task puts one value, all wait for each other, and then any can get any. Both kinds abort the job if a task
exits without having signed off.
"""

from __future__ import annotations

import concurrent.futures
import ctypes
import os
import re
import socket
import threading
from collections.abc import Mapping

from ...node.system import procs
from .. import ancestry

_KEY = "launch"


class NoStore(Exception):
    """This mpirun's store cannot be used. The text says why."""


def all_gather(environ: Mapping[str, str], rank: int, size: int, value: str, timeout: float) -> list[str] | None:
    """Return each task's value, by rank, or None if not all have called this in time. A value is a short word.

    The work is done on a thread, so that Ctrl-C and the time-out act while a C library waits.
    """
    values: concurrent.futures.Future[list[str]] = concurrent.futures.Future()

    def work() -> None:
        try:
            values.set_result(_exchange(environ, rank, size, value))
        except Exception as error:
            values.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return values.result() if concurrent.futures.wait([values], timeout).done else None


def _exchange(environ: Mapping[str, str], rank: int, size: int, value: str) -> list[str]:
    if environ.get("PMI_FD", "").isdecimal():
        return _by_pmi(int(environ["PMI_FD"]), rank, size, value)
    if "PMIX_NAMESPACE" in environ:
        return _by_pmix(size, value)
    raise NoStore("it offers neither PMI nor PMIx")


def _by_pmi(fd: int, rank: int, size: int, value: str) -> list[str]:
    """Gather the values by PMI-1, in which a request and its answer are each one line of NAME=VALUE words."""
    try:
        with socket.socket(fileno=os.dup(fd)) as connection, connection.makefile("rw") as stream:

            def ask(request: str) -> dict[str, str]:
                print(f"cmd={request}", file=stream, flush=True)
                answer = dict(re.findall(r"(\w+)=(\S*)", stream.readline()))
                if not answer or answer.get("rc", "0") != "0":
                    raise NoStore(f"PMI refused {request.split()[0]}, as it does once a task has used it")
                return answer

            ask("init pmi_version=1 pmi_subversion=1")
            store = ask("get_my_kvsname")["kvsname"]
            ask(f"put kvsname={store} key={_KEY}{rank} value={value}")
            ask("barrier_in")
            values = [ask(f"get kvsname={store} key={_KEY}{each}")["value"] for each in range(size)]
            ask("finalize")
            return values
    except OSError as error:
        raise NoStore(f"its PMI socket cannot be used ({error.strerror})") from None


class _Process(ctypes.Structure):
    """pmix_proc_t, of pmix_common.h."""

    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    """pmix_value_t, with its union taken as a string."""

    _fields_ = (("type", ctypes.c_uint16), ("string", ctypes.c_char_p), ("rest_of_the_union", ctypes.c_char * 16))


_PMIX_STRING, _PMIX_GLOBAL = 3, ctypes.c_uint8(3)
_NONE = None, ctypes.c_size_t(0)  # an empty array, and its length


def _by_pmix(size: int, value: str) -> list[str]:
    library, own = _pmix_library(), _Process()

    def call(function: str, *args: object) -> None:
        if status := getattr(library, f"PMIx_{function}")(*args):
            raise NoStore(f"PMIx_{function} returned {status}")

    def get(rank: int) -> str:
        found = ctypes.POINTER(_Value)()
        call("Get", ctypes.byref(_Process(own.namespace, rank)), _KEY.encode(), *_NONE, ctypes.byref(found))
        return str(found.contents.string.decode())

    call("Init", ctypes.byref(own), *_NONE)
    call("Put", _PMIX_GLOBAL, _KEY.encode(), ctypes.byref(_Value(_PMIX_STRING, value.encode())))
    call("Commit")
    call("Fence", *_NONE, *_NONE)
    values = [get(rank) for rank in range(size)]
    call("Fence", *_NONE, *_NONE)  # a value is fetched from its task's node, so none may sign off before this
    call("Finalize", *_NONE)
    return values


def _pmix_library() -> ctypes.CDLL:
    """Load the libpmix that Open MPI's daemon above this process has loaded, or else the system's."""
    maps = (procs.read_text(f"/proc/{pid}/maps") for pid in ancestry.lineage())
    path = next(filter(None, (re.search(r"/\S*/libpmix\.so\S*", text) for text in maps)), ["libpmix.so.2"])[0]
    try:
        return ctypes.CDLL(path)
    except OSError:
        raise NoStore("its libpmix cannot be found") from None
