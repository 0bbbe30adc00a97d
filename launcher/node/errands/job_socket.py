"""The client of a running job's control socket, through which commands such as `launch stop` reach its controller.

Each controller listens on a Unix socket, `RUN_ID.sock`, in the user's private folder on its own machine. This module
runs on that machine: in the command itself, or in a short login.
"""

from __future__ import annotations

import contextlib
import os
import socket

from ..system.private_dir import node_dir
from ..wire.errands import AskJob, JobSaid
from ..wire.frames import MESSAGE, header


def address(folder_fd: int, name: str) -> str:
    """Return a short path for a socket in an open folder.

    A socket's path may have only 107 bytes (`sun_path` in linux/un.h), and the folder's own may be longer.
    """
    return (
        f"/proc/self/fd/{folder_fd}/{name}" if os.path.isdir("/proc/self/fd") else os.path.join(node_dir("runs"), name)
    )


def listening() -> list[str]:
    """List the runs that have a socket."""
    return [name[: -len(".sock")] for name in os.listdir(node_dir("runs")) if name.endswith(".sock")]


def ask(question: AskJob) -> JobSaid:
    """Send a job one request, and return its one line of answer. A socket that a killed job has left is removed."""
    folder, name, body = os.open(node_dir("runs"), os.O_RDONLY), question.run_id + ".sock", question.request.encode()
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(question.timeout)
            connection.connect(address(folder, name))
            connection.sendall(header(MESSAGE, 0, len(body)) + body)
            with connection.makefile("rb") as answers:
                return JobSaid(answers.readline().decode(), found=True)
    except (socket.timeout, BlockingIOError):
        return JobSaid("", found=True, timed_out=True)
    except ConnectionRefusedError:  # nothing listens on the socket, because the job's launcher was killed
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=folder)
        return JobSaid("", found=False)
    except OSError:
        return JobSaid("", found=False)
    finally:
        os.close(folder)
