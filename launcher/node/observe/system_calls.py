"""The system calls that the tracer looks at, and the seccomp filter that stops a process at those alone.

The numbers are from the kernel's asm/unistd_64.h and asm-generic/unistd.h. seccomp(2) describes the filter.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from ..system.procs import libc

# By name: a call's number on x86-64, and on 64-bit Arm, which lacks the older ones.
_STOPPED_AT = {
    "open": (2, None), "openat": (257, 56), "openat2": (437, 437), "creat": (85, None),
    "stat": (4, None), "lstat": (6, None), "newfstatat": (262, 79), "statx": (332, 291),
    "access": (21, None), "faccessat": (269, 48), "faccessat2": (439, 439),
    "readlink": (89, None), "readlinkat": (267, 78), "chdir": (80, 49),
    "getdents": (78, None), "getdents64": (217, 61), "execve": (59, 221), "execveat": (322, 281),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276), "link": (86, None), "linkat": (265, 37),
    "symlink": (88, None), "symlinkat": (266, 36), "mkdir": (83, None), "mkdirat": (258, 34),
    "mknod": (133, None), "mknodat": (259, 33), "unlink": (87, None), "unlinkat": (263, 35), "rmdir": (84, None),
    "truncate": (76, 45), "utimensat": (280, 88), "connect": (42, 203), "listen": (50, 201),
    "ptrace": (101, 117), "clone": (56, 220), "io_uring_setup": (425, 425), "io_uring_enter": (426, 426),
    "mount": (165, 40), "move_mount": (429, 429), "chroot": (161, 51), "pivot_root": (155, 41), "setns": (308, 268),
}  # fmt: skip
_NOT_STOPPED_AT = {
    "write": (1, 64), "writev": (20, 66), "sendto": (44, 206), "sendmsg": (46, 211), "close": (3, 57),
    "seccomp": (317, 277),
}  # fmt: skip
MACHINES = ("x86_64", "aarch64")
_COLUMN = int(os.uname().machine == "aarch64")
_NUMBERS = {name: row[_COLUMN] for name, row in {**_STOPPED_AT, **_NOT_STOPPED_AT}.items()}
NAMES = {number: name for name, number in _NUMBERS.items() if number is not None}
FOREIGN_CALL = 1  # the filter's message to the tracer for a call of another architecture, whose numbers differ

_AUDIT_ARCH = (0xC000003E, 0xC00000B7)[_COLUMN]
_AT_EMPTY_PATH, _CLONE_UNTRACED = 0x1000, 0x00800000
# The calls that are stopped at only with or without a flag: the argument's index, the flag, and whether it must be set.
# With AT_EMPTY_PATH a stat is of a file that is open already, and Python makes two of those for each that it opens.
_CONDITIONS = {
    "newfstatat": (3, _AT_EMPTY_PATH, False), "statx": (2, _AT_EMPTY_PATH, False), "clone": (0, _CLONE_UNTRACED, True),
}  # fmt: skip
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06  # instructions of classic BPF
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _TRACE = 0x7FFF0000, 0x7FF00000
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _FLAG_SPEC_ALLOW = 38, 1, 4


def _program() -> bytes:
    """Assemble the filter. An instruction is a code, how many to skip if its test holds and if not, and a value."""
    program = [(_LOAD, 0, 0, _ARCH_AT), (_IF_EQUAL, 1, 0, _AUDIT_ARCH), (_RETURN, 0, 0, _TRACE | FOREIGN_CALL)]
    program.append((_LOAD, 0, 0, _NUMBER_AT))
    for name in _STOPPED_AT:
        if (number := _NUMBERS[name]) is None:
            continue
        block = [(_RETURN, 0, 0, _TRACE)]
        if name in _CONDITIONS:
            index, flag, is_set = _CONDITIONS[name]
            test = (_IF_ANY_BIT, int(not is_set), int(is_set), flag)
            block = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * index), test, *block, (_RETURN, 0, 0, _ALLOW)]
        program += [(_IF_EQUAL, 0, len(block), number), *block]
    return b"".join(struct.pack("HBBI", *each) for each in (*program, (_RETURN, 0, 0, _ALLOW)))


def install_filter() -> None:
    """Put the filter on this process and all that it will start, for good. Without a tracer those calls then fail."""
    code = _program()
    buffer = ctypes.create_string_buffer(code, len(code))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))

    def error_with(flags: int) -> int:
        words = map(ctypes.c_long, (_NUMBERS["seccomp"] or 0, _SET_MODE_FILTER, flags))
        return ctypes.get_errno() if libc.syscall(*words, program) else 0

    # Without this flag, kernels from 4.17 to 5.15 slow a filtered process down, to guard against Spectre.
    flags = _FLAG_SPEC_ALLOW
    if (error := error_with(flags)) == errno.EINVAL:
        error = error_with(flags := 0)
    if error == errno.EACCES:  # anyone but the administrator has to give up setuid programs: see stand_in.py
        libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        error = error_with(flags)
    if error:
        raise OSError(error, os.strerror(error))
