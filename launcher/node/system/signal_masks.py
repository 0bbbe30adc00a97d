"""Which signals another process catches, ignores or blocks, from /proc/PID/status. See proc(5).

The agent asks before it signals a rank. Code inside a rank asks too (rank/loader_workers.py), where the user's script
would see every import. So this file imports nothing.
"""


def catches(pid: int, number: int) -> bool:
    return _in_mask(pid, b"SigCgt:", number)


def ignores(pid: int, number: int) -> bool:
    return _in_mask(pid, b"SigIgn:", number)


def blocks(pid: int, number: int) -> bool:
    return _in_mask(pid, b"SigBlk:", number)


def would_die_of(pid: int, number: int) -> bool:
    """Tell whether a signal would have its default effect on a process, which for most signals is to kill it."""
    return not (catches(pid, number) or ignores(pid, number) or blocks(pid, number))


def _in_mask(pid: int, label: bytes, number: int) -> bool:
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            mask = file.read().partition(label)[2].split()
    except OSError:
        return False
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)
