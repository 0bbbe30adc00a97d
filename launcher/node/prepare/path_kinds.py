"""Telling by its name what a path is to preprocessing: data, installed software, a log, or part of the machine.

Every program touches hundreds of paths that say nothing about its result, and that differ between hosts and jobs.
"""

from __future__ import annotations

import re

# Names that never count: caches, launch's folders, NFS's .nfsXXXX, and editors' .x.swp and x~.
_NOISE = re.compile(r"__pycache__|\.(launch(-.*)?|ipynb_checkpoints|DS_Store|nfs[0-9a-f]{16,}|.*\.sw[n-p])|.*~")
_LOG = re.compile(r".*\.(log|out|err)(\.\d+)?|.*\.[oe]\d+")  # as Slurm, nohup, PBS and Grid Engine name them
_PYTHONS = re.compile(r"/(site|dist)-packages(/|$)|/lib(64)?/python3[^/]*(/|$)")
_PROGRAMS = re.compile(r"(/usr(/local)?)?/s?bin(/|$)")
_LIBRARY = re.compile(r".*\.so(\.[\d.]+)?")
_OF_THE_MACHINE = re.compile(
    r"(/usr(/local)?)?/lib(32|64|exec)?(/|$)|/usr/share/(locale|terminfo|ca-certificates)|/(var/)?run/(?!media/)"
    r"|/var/(lib/sss|db)/|/dev/shm/sem\.|/usr/local/cuda|/opt/rocm"
    r"|/etc/(ld\.so|locale|host|resolv|nsswitch|passwd|group|machine-id|gai\.|ssl|pki|selinux|mtab|alternatives"
    r"|[\w-]*release)"
    r"|.*/(lib(cuda|nvidia-[\w-]+)\.so[\d.]*|nvidia-smi)$"
    # Credentials, which are renewed while the data stays the same.
    r"|.*/(\.netrc$|\.(aws|ssh|azure)/|\.config/gcloud/)"
)
# The folders of a download from the Hugging Face Hub, and of a table that datasets has built: VERSION/HASH.
_IN_A_CACHE = re.compile(r"/(models|datasets|spaces)--\w|/\d+\.\d+\.\d+/[0-9a-f]{16,}")


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def is_noise(name: str) -> bool:
    return bool(_NOISE.fullmatch(name))


def is_log(path: str) -> bool:
    return bool(_LOG.fullmatch(name_of(path)))


def is_lock(path: str) -> bool:
    return path.endswith(".lock")


def is_code(path: str) -> bool:
    return path.endswith((".py", ".sh"))


def package_of(path: str) -> str:
    """Name the installed Python package that a path is part of, or return ""."""
    found = re.search(r"/(?:site|dist)-packages/(\w+)", path)
    return found[1] if found else ""


def is_in_a_cache(path: str) -> bool:
    """Tell whether a path is in a library's cache, which other jobs fill and empty."""
    return bool(_IN_A_CACHE.search(path))


def is_library(path: str) -> bool:
    return bool(_LIBRARY.fullmatch(name_of(path)))


def is_system_program(path: str) -> bool:
    return bool(_PROGRAMS.match(path))


def is_installed(path: str) -> bool:
    """Tell whether a path is part of Python, of an installed package, or of the system's programs."""
    return bool(_PYTHONS.search(path)) or is_system_program(path)


def never_counts(path: str) -> bool:
    """Tell whether a whole path is a cache of Python's or a part of the machine, such as its C library."""
    if "/__pycache__" in path or "/.launch/" in path or is_noise(name_of(path)):
        return True
    return bool(_OF_THE_MACHINE.match(path)) and not _PYTHONS.search(path)
