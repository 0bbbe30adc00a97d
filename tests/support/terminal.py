"""A command on a real pty, and the screen that a person would see."""

import fcntl
import os
import struct
import termios
import threading

import pyte
from harness import wait_until


class Terminal:
    def __init__(self, place, *argv, env=None, size=(30, 110)):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))
        self.raw = b""
        self.screen = pyte.Screen(size[1], size[0])
        self._lock = threading.Lock()
        # A new session takes the first terminal that it opens as its own.
        adopt = ("setsid", "--wait", "--ctty") if place.enter("head") else ("sh", "-c", 'exec "$@" <"$(tty)"', "sh")
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        self.process = place.spawn(*adopt, *argv, env={"TERM": "xterm", **(env or {})}, **streams)
        os.close(slave)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        stream = pyte.ByteStream(self.screen)
        try:
            while data := os.read(self._master, 1 << 16):
                with self._lock:
                    self.raw += data
                    stream.feed(data)
        except OSError:  # the last process has closed it
            os.close(self._master)

    @property
    def rows(self):
        with self._lock:
            return [row.rstrip() for row in self.screen.display if row.strip()]

    def shows(self, text, count=1):
        wait_until(lambda: "\n".join(self.rows).count(text) >= count, lambda: f"{text!r} in {self.rows}")
        return self

    def type(self, keys):
        os.write(self._master, keys.encode())

    def ends(self, status=0):
        assert self.process.wait() == status, self.rows
        self._reader.join(30)
        return self
