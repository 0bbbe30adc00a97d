"""The program that a short login runs on a host, for a command such as `launch logs` or `launch fetch`.

It reads the requests of `wire/errands.py` from stdin and answers on stdout, until its caller leaves or has gone quiet.
For `--detach` it turns into the lead, the controller that takes the job over.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys

from ..system.private_dir import NodeError, node_dir, store
from ..wire import messages
from ..wire.errands import FindWriters, Pack, Refusal, Request, StartLead
from ..wire.frames import MARKER, Decoder
from .answers import answer
from .packing import FileSender, files_being_written

# After so many idle seconds SIGALRM ends this program, since sshd does not notice a caller whose network has gone.
_IDLE_TIMEOUT = 60
_START_LEAD = "import sys; sys.path.insert(0, sys.argv[1]); from launcher.runtime.detach.lead import main; main()"


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    decoder = Decoder()
    # The caller skips whatever a login script has printed before this marker.
    _send(MARKER)
    while data := os.read(0, 1 << 18):
        signal.alarm(_IDLE_TIMEOUT)
        decoder.feed(data)
        while frame := decoder.next():
            try:
                _serve(messages.decode(frame[2], Request))
            except (OSError, NodeError) as error:
                _send(messages.encode(Refusal(str(error))))


def _serve(request: Request) -> None:
    if isinstance(request, Pack):
        for piece in FileSender(request).frames():
            _send(piece)
    elif isinstance(request, FindWriters):
        _send(messages.encode(files_being_written(request.path)))
    elif isinstance(request, StartLead):
        _become_the_lead(request)
    else:
        _send(messages.encode(answer(request)))


def _send(data: bytes) -> None:
    signal.alarm(_IDLE_TIMEOUT)
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _become_the_lead(request: StartLead) -> None:
    """Store the launcher's code on this host, and replace this process with a controller that runs it."""
    root = node_dir("code", request.digest)
    store(root, {name: text.encode() for name, text in request.code.items()})
    lock = os.open(root, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_SH)  # systemd-tmpfiles does not clean a locked folder: see tmpfiles.d(5)
    os.set_inheritable(lock, True)
    signal.alarm(0)
    os.execv(request.python, [request.python, "-I", "-S", "-B", "-c", _START_LEAD, root])
