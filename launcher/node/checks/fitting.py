"""Fitting the variables that the launcher has forwarded to this host, which may be set up differently.

Some name a locale, a library, a certificate or a device. Where the host lacks that, the variable would break programs
that work without it, so it is set aside. A path of the user's data stays, unless the host has a value of its own: a
script that misses a file says so, but one that falls back on a default trains on other data.
"""

from __future__ import annotations

import contextlib
import ctypes
import locale
import os
import re
import socket
from typing import Callable, Dict

from ..system.procs import libc
from ..system.programs import which

Variables = Dict[str, str]


def _exists(value: str, env: Variables) -> bool:
    return not value.startswith("/") or any(map(os.path.exists, value.split(":")))


def _can_be_made(value: str, env: Variables) -> bool:
    """Tell whether at most the last two parts of a path are missing. The first two, as in /home/me, must be there."""
    parts = os.path.normpath(value).split("/")
    return _exists("/".join(parts[: max(len(parts) - 2, 3)]), env)


def _is_a_program(value: str, env: Variables) -> bool:
    return all(which(word, env) for word in value.split()[:1])


def _are_libraries(value: str, env: Variables) -> bool:
    """Tell whether all files of LD_PRELOAD exist. A bare name or one with $LIB is for the loader to find."""
    return all(_exists(path, env) for path in re.split(r"[: ]", value) if "$" not in path)


def _is_a_locale(value: str, env: Variables) -> bool:
    """Ask the C library for a locale. setlocale() would change that of the agent's other threads."""
    if not value or "LOCPATH" in env:
        return True
    libc.newlocale.restype = ctypes.c_void_p
    found = libc.newlocale(1 << locale.LC_CTYPE, os.fsencode(value), None)
    if found:
        libc.freelocale(ctypes.c_void_p(found))
    return bool(found)


def _has_aws_profiles(value: str, env: Variables) -> bool:
    files = (env.get("AWS_CONFIG_FILE", "~/.aws/config"), env.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
    return any(os.path.exists(os.path.expanduser(path)) for path in files)


# Names, each with the test that a value has to pass on this host. The first row that matches counts.
_NEEDS: tuple[tuple[str, Callable[[str, Variables], bool]], ...] = (
    (r"LANG|LC_(ALL|CTYPE|COLLATE|MESSAGES|MONETARY|NUMERIC|TIME|PAPER|NAME|ADDRESS|TELEPHONE|MEASUREMENT"
     r"|IDENTIFICATION)", _is_a_locale),
    (r"LD_(PRELOAD|AUDIT)", _are_libraries),
    (r"CC|CXX|FC|LD|AR|AS|CPP|EDITOR|VISUAL|PAGER|GIT_SSH(_COMMAND)?", _is_a_program),
    (r"AWS_(DEFAULT_)?PROFILE", _has_aws_profiles),
    (r".*(_CA_BUNDLE|_CA_?CERTS(_FILE)?|_CAINFO|_SSL_ROOTS_FILE_PATH)|(NIX_)?SSL_CERT_(FILE|DIR)|PIP_(CERT|CONFIG_FILE)"
     r"|GOOGLE_APPLICATION_CREDENTIALS|AWS_(CONFIG|SHARED_CREDENTIALS)_FILE|KUBECONFIG|KRB5_CONFIG|NETRC|LOCPATH|TZDIR"
     r"|(JAVA|CARGO|RUSTUP|SPARK|HADOOP)_HOME|(PYENV|SPACK)_ROOT|GOROOT|UV|UV_PYTHON|(NVM|HOMEBREW|MAMBA)_.*"
     r"|PBS_NODEFILE|PE_HOSTFILE|LSB_DJOB_(HOST|RANK)FILE", _exists),
    (r"XDG_(CACHE|CONFIG|DATA)_HOME|(UV|PIP|PIPX|POETRY|CCACHE)_(\w*DIR|HOME)|UV_PROJECT_ENVIRONMENT|MPLCONFIGDIR",
     _can_be_made),
)  # fmt: skip
# These choose among the launching machine's installed software, so they suit only a host that is set up like it.
_OF_AN_INSTALLATION = (
    r"LD_(PRELOAD|AUDIT)|(PYENV|ASDF|_*MISE|CMAKE|NIX)_.*|(C|CXX|CPP|LD)FLAGS|PKG_CONFIG_PATH|MPLBACKEND"
    r"|OPENBLAS_CORETYPE"
)
_ENVIRONMENTS = (
    ("VIRTUAL_ENV", "VIRTUAL_ENV"),
    ("CONDA_PREFIX", "CONDA_"),
)  # its folder, and all its variables' prefix
_NAMES_DEVICES = r"\w+_SOCKET_IFNAME|NCCL_IB_HCA|UCX_NET_DEVICES"


def depends_on_the_host(name: str) -> bool:
    """Tell whether a host that has no variable of this name may still set the forwarded one aside."""
    patterns = (_OF_AN_INSTALLATION, *(names for names, _ in _NEEDS), *(f"{prefix}.*" for _, prefix in _ENVIRONMENTS))
    return any(re.fullmatch(pattern, name) for pattern in patterns)


def fit(forward: Variables, own: Variables, is_alike: bool) -> tuple[Variables, list[str]]:
    """Return the forwarded variables that this host takes, and the names of the settings for which it keeps its `own`.

    `is_alike` says that the host is set up like the launching machine, as the nodes of one cluster are.
    """
    fitted = dict(forward) if is_alike else _for_another_machine(forward, own)
    env = {**own, **fitted}
    for name, value in list(fitted.items()):
        is_usable = next((test for names, test in _NEEDS if re.fullmatch(names, name)), None)
        if is_usable and not is_usable(value, env):
            del fitted[name]
    differing = (name for name in fitted if name in own and own[name] != fitted[name])
    kept = [name for name in differing if _prefers_its_own(name, own[name], fitted[name], is_alike)]
    return {name: value for name, value in fitted.items() if name not in kept}, kept


def _for_another_machine(forward: Variables, own: Variables) -> Variables:
    """Fit the forwarded variables to a host that is not set up like the launching machine.

    A laptop's /usr/bin must not hide the Python that a rented machine has first on its PATH. Nor may the laptop's
    virtual or conda environment, where the host lacks it, hide the host's own.
    """
    fitted = {name: value for name, value in forward.items() if not re.fullmatch(_OF_AN_INSTALLATION, name)}
    if "PATH" in forward and "PATH" in own:
        own_folders = set(map(os.path.realpath, own["PATH"].split(":")))
        extra = [folder for folder in forward["PATH"].split(":") if os.path.realpath(folder) not in own_folders]
        fitted["PATH"] = ":".join([*extra, own["PATH"]])
    for folder_variable, prefix in _ENVIRONMENTS:
        if folder_variable in forward and not os.path.isdir(forward[folder_variable]):
            fitted = {name: value for name, value in fitted.items() if not name.startswith(prefix)}
    return fitted


def _prefers_its_own(name: str, own: str, forwarded: str, is_alike: bool) -> bool:
    """Tell whether the host's value describes this host, while the forwarded one describes another."""
    if re.fullmatch(_NAMES_DEVICES, name):
        return not _names_a_device_here(forwarded)
    host = socket.gethostname()
    short_name = host.partition(".")[0]
    if not (own.startswith("/") and forwarded.startswith("/")):
        return own in (host, short_name) or _is_an_address_here(own)
    if ":" in own + forwarded or os.path.exists(forwarded) or not os.path.exists(own):
        return False
    return short_name in own.split("/") or not (is_alike or _can_be_made(forwarded, {}))


def _names_a_device_here(value: str) -> bool:
    """Tell whether a list such as "=eth0,ib" or "mlx5_0:1" fits a network device of this host. "^eth0" fits any."""
    devices = [name for _, name in socket.if_nameindex()]
    with contextlib.suppress(OSError):
        devices += os.listdir("/sys/class/infiniband")
    prefixes = tuple(item.partition(":")[0] for item in value.lstrip("=").split(","))
    return value.startswith("^") or value == "all" or any(device.startswith(prefixes) for device in devices)


def _is_an_address_here(value: str) -> bool:
    """Tell whether a value is an IPv4 address by which others know this host. Only such an address can be bound."""
    if not re.fullmatch(r"(?!0\.|127\.)\d+(\.\d+){3}", value):
        return False
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind((value, 0))
        return True
    return False
