"""One thread of a traced process: stopping and resuming it, and reading its registers and its memory.

ptrace(2) describes the requests. All but `seize` need the thread to be stopped, and raise ProcessLookupError if it has
been killed meanwhile.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from ..system.procs import libc

CONTINUE, TO_NEXT_CALL, STAY_STOPPED = 7, 24, 0x4208  # PTRACE_CONT, PTRACE_SYSCALL and PTRACE_LISTEN
_GET_MESSAGE, _SEIZE = 0x4201, 0x4206
# TRACESYSGOOD; TRACEFORK, -VFORK, -CLONE and -EXEC; TRACESECCOMP; and EXITKILL, since without its tracer a filtered
# process would go on with every open failing.
_OPTIONS = 0x1 | 0x1E | 0x80 | 0x100000
_AT_FDCWD, _PAGE = -100, 4096

_ptrace = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * 4, use_errno=True)(("ptrace", libc))
_registers = (ctypes.c_int64 * 34)()
_vector = (ctypes.c_uint64 * 2)(ctypes.addressof(_registers), ctypes.sizeof(_registers))

# Places in struct user_regs_struct: a call's number, its first five arguments, its result, and the stack pointer. Then
# the requests that get and set the registers, with their address and data. User-Mode Linux has only the older pair.
if os.uname().machine == "aarch64":
    _NUMBER, _ARGUMENTS, _RESULT, _STACK = 8, (0, 1, 2, 3, 4), 0, 31
    _GET, _SET, _REGISTERS = 0x4204, 0x4205, (1, ctypes.addressof(_vector))  # PTRACE_GETREGSET, of NT_PRSTATUS
else:
    _NUMBER, _ARGUMENTS, _RESULT, _STACK = 15, (14, 13, 12, 7, 9), 10, 19
    _GET, _SET, _REGISTERS = 12, 13, (0, ctypes.addressof(_registers))  # PTRACE_GETREGS


class Tracee:
    """A thread, by its id."""

    def __init__(self, tid: int) -> None:
        self.tid = tid

    def _request(self, request: int, address: int = 0, data: int = 0) -> None:
        if _ptrace(request, self.tid, address, data) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def seize(self) -> None:
        self._request(_SEIZE, 0, _OPTIONS)

    def resume(self, how: int, signal_number: int = 0) -> None:
        self._request(how, 0, signal_number)

    def message(self) -> int:
        """Return the number that the kernel, or the seccomp filter, gave with the current stop."""
        value = ctypes.c_ulong()
        self._request(_GET_MESSAGE, 0, ctypes.addressof(value))
        return value.value

    # Registers

    def _load(self) -> ctypes.Array[ctypes.c_int64]:
        self._request(_GET, *_REGISTERS)
        return _registers

    def call(self) -> tuple[int, list[int]]:
        """Return the number and the arguments of the call that it is entering."""
        registers = self._load()
        return registers[_NUMBER], [registers[place] for place in _ARGUMENTS]

    def result(self) -> int:
        """Return the result of the call that it is leaving. A failure is a negated errno."""
        return int(self._load()[_RESULT])

    def stack_pointer(self) -> int:
        return int(self._load()[_STACK])

    def set_stack_pointer(self, address: int) -> None:
        self._load()[_STACK] = address
        self._request(_SET, *_REGISTERS)

    def set_arguments(self, *values: int) -> None:
        registers = self._load()
        for place, value in zip(_ARGUMENTS, values):
            registers[place] = value
        self._request(_SET, *_REGISTERS)

    # Memory

    def read(self, address: int, size: int) -> bytes:
        """Return its memory, as far as that is mapped."""
        fd = os.open(f"/proc/{self.tid}/mem", os.O_RDONLY)
        try:
            return os.pread(fd, size, address) if address > 0 else b""
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return b""
        finally:
            os.close(fd)

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.tid}/mem", "r+b", buffering=0) as memory:
            if os.pwrite(memory.fileno(), data, address) < len(data):
                raise OSError(errno.EIO, os.strerror(errno.EIO))

    def string(self, address: int) -> bytes:
        """Return the bytes up to the next NUL."""
        text = self.read(address, 256)
        while b"\0" not in text and (more := self.read(address + len(text), _PAGE)):
            text += more
        return text.partition(b"\0")[0]

    def pointers(self, address: int) -> list[int]:
        """Return an array of pointers that ends in NULL, such as argv."""
        found: list[int] = []
        while 0 not in found and (data := self.read(address + 8 * len(found), _PAGE)):
            found += struct.unpack_from(f"{len(data) // 8}Q", data)
        return found[: found.index(0)] if found else []

    # What /proc says of it

    def opened_as(self, fd: int) -> str:
        """Return the path of one of its descriptors, or "" if that is not open."""
        fd = ctypes.c_int(fd).value  # the upper half of the register is undefined
        try:
            return os.readlink(f"/proc/{self.tid}/cwd" if fd == _AT_FDCWD else f"/proc/{self.tid}/fd/{fd}")
        except FileNotFoundError:
            return ""

    def program(self) -> str:
        return os.readlink(f"/proc/{self.tid}/exe")

    def path(self, address: int, folder_fd: int = _AT_FDCWD) -> tuple[str, bool]:
        """Return the whole path that a call names, or "", and whether it was given as a whole path."""
        name = os.fsdecode(self.string(address))
        if name.startswith("/"):
            return name, True
        folder = self.opened_as(folder_fd) if name else ""
        return f"{folder}/{name}" if folder.startswith("/") else "", False
