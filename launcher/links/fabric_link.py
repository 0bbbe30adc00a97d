"""SSH through the fabric library, for where there is no OpenSSH client. `direct.py` uses it to log in to the hosts.

It uses a raw channel, since fabric's `run()` is quadratic in output, and it checks host keys, which fabric does not.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import select
import socket
import threading
from typing import Any

import fabric
import paramiko

from ..config.hosts.hostfile import Host
from ..errors import LaunchError
from .ssh import REMOTE_COMMAND

_SETTINGS = (
    "Port", "User", "HostName", "IdentityFile", "ProxyJump", "ProxyCommand", "ConnectTimeout", "ForwardAgent",
    "UserKnownHostsFile", "StrictHostKeyChecking",
)  # fmt: skip
_FLAGS = {"-p": "Port", "-l": "User", "-i": "IdentityFile", "-J": "ProxyJump"}

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # or its threads print tracebacks


class Fabric:
    """Makes logins with the settings of --ssh-option and of the user's ssh config files."""

    def __init__(self, options: list[str], timeout: float) -> None:
        self._timeout = timeout
        lines, files = ["Host *"], ["~/.ssh/config", "/etc/ssh/ssh_config"]
        for flag, value in zip(options[::2], [*options[1::2], ""], strict=False):
            setting = f"{_FLAGS[flag]} {value}" if flag in _FLAGS else value
            if flag == "-F":
                files = [value]
            elif flag in ("-o", *_FLAGS) and re.match(rf"(?i)({'|'.join(_SETTINGS)})[ =].+\Z", setting):
                lines.append(setting)
            else:
                known = ", ".join(_SETTINGS)
                raise LaunchError(f"--ssh-option {value or flag}: fabric knows only {known}. Or use --transport ssh.")
        try:
            # The first value wins, as in OpenSSH.
            self._ssh_config = paramiko.SSHConfig.from_text("\n".join(lines))
            for path in filter(os.path.isfile, map(os.path.expanduser, files)):
                with open(path) as file:
                    self._ssh_config.parse(file)
        except (OSError, ValueError, paramiko.SSHException) as error:
            raise LaunchError(f"fabric cannot read your ssh settings: {error}. Use --transport ssh.") from None

    def start(self, host: Host) -> FabricTransport:
        return FabricTransport(self, host)

    def connect(self, host: Host) -> Any:
        """Return a fabric connection to a host, not yet opened, that checks the host key at every hop."""
        config = fabric.Config(ssh_config=self._ssh_config, lazy=True)
        timeouts = dict.fromkeys(("banner_timeout", "auth_timeout"), self._timeout)
        timeout = float(self._ssh_config.lookup(host.name).get("connecttimeout", self._timeout))
        connection = fabric.Connection(
            host.name, host.user, host.port, config=config, connect_timeout=timeout, connect_kwargs=timeouts
        )
        hop = connection
        while isinstance(hop, fabric.Connection):
            _check_host_keys(hop)
            hop = hop.gateway
        return connection


def _check_host_keys(connection: Any) -> None:
    """Give a connection its host's keys from known_hosts, and have it refuse others unless the settings allow them."""
    settings, client = connection.ssh_config, connection.client
    paths = [*settings.get("userknownhostsfile", "~/.ssh/known_hosts").split(), "/etc/ssh/ssh_known_hosts"]
    for path in filter(os.path.isfile, map(os.path.expanduser, paths)):
        with open(path, errors="replace") as file:
            for line in file:
                # paramiko's own loader is quadratic, and gives up at the first @cert-authority line.
                names = line.partition(" ")[0]
                # A name that begins with "|" is hashed, so it may be this host's.
                if names.startswith("|") or connection.host in names:
                    with contextlib.suppress(Exception):
                        entry = paramiko.hostkeys.HostKeyEntry.from_line(line)
                        for name in entry.hostnames if entry else ():
                            client.get_host_keys().add(name, entry.key.get_name(), entry.key)  # type: ignore[union-attr]
    lenient = settings.get("stricthostkeychecking", "").lower() in ("no", "off", "accept-new")
    client.set_missing_host_key_policy(paramiko.AutoAddPolicy() if lenient else paramiko.RejectPolicy())


class FabricTransport:
    """One login, as `direct.py` wants a transport. Two threads copy between its ssh channel and the socket `fd`."""

    def __init__(self, owner: Fabric, host: Host) -> None:
        ours, self._socket = socket.socketpair()
        self.fd = ours.detach()
        self.said = ""
        self.ended = False
        self._connection: Any = None
        threading.Thread(target=self._run, args=(owner, host), daemon=True).start()

    def end(self, number: int = 0) -> None:
        with contextlib.suppress(Exception):
            self._connection.client.close()

    def _run(self, owner: Fabric, host: Host) -> None:
        try:
            self._connection = owner.connect(host)
            channel = self._connection.create_session()
            with contextlib.suppress(AttributeError, OSError):  # behind a jump host, `sock` is not a real socket
                channel.get_transport().sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            channel.exec_command(REMOTE_COMMAND)
            threading.Thread(target=self._upload, args=(channel,), daemon=True).start()
            self._download(channel)
        except Exception as error:  # paramiko raises many kinds; `ssh.explain` goes by the text
            details = " ".join(map(str, getattr(error, "errors", {}).values()))
            self.said += f"\n{details or error or type(error).__name__}"
        finally:
            self.ended = True
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
            with contextlib.suppress(Exception):
                self._connection.close()

    def _download(self, channel: paramiko.Channel) -> None:
        poll = select.poll()
        poll.register(channel, select.POLLIN)
        while True:
            finished = channel.eof_received or channel.closed
            if channel.recv_stderr_ready():
                self.said = (self.said + channel.recv_stderr(1 << 16).decode(errors="replace"))[-4096:]
            elif channel.recv_ready():
                self._socket.sendall(channel.recv(1 << 18))
            elif finished:
                return
            else:
                poll.poll(1000)

    def _upload(self, channel: paramiko.Channel) -> None:
        with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
            while data := self._socket.recv(1 << 18):
                channel.sendall(data)
            channel.shutdown_write()
