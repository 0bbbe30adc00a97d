"""Finding the folders, beside its working folder, from which a job may import the user's own code."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from urllib.parse import unquote

from ..config.job import Job
from ..node.freeze import packages
from ..node.location import NODE_FOLDER

OWN_PACKAGE = os.path.realpath(os.path.dirname(NODE_FOLDER))
_OWN_DISTRIBUTION = "rank_launcher"
_OF_INSTALLED_CODE = re.compile(r"/(site|dist)-packages(/|$)|/lib(64)?/python3")


def interpreter_of(job: Job) -> tuple[str, list[str]]:
    """Return the version and the search path that the job's interpreter has on this machine, if it is here."""
    if job.interpreter == sys.executable:
        return sys.version.split()[0], list(filter(_OF_INSTALLED_CODE.search, sys.path))
    version, folders = packages.ask(job.interpreter, dict(os.environ))
    return version, list(filter(_OF_INSTALLED_CODE.search, folders))


def python_path(job: Job, folder: str) -> list[str]:
    """List the folders of the job's PYTHONPATH. A relative one counts from `folder`."""
    values = [os.environ.get("PYTHONPATH", ""), *(each.value for each in job.settings if each.name == "PYTHONPATH")]
    return [os.path.join(folder, entry) for entry in values[-1].split(":") if entry]


def is_the_users(folder: str) -> bool:
    """Tell whether a folder may hold the user's code, and not installed packages or launch itself."""
    is_ours = (OWN_PACKAGE + "/").startswith(folder + "/") or folder.startswith(OWN_PACKAGE + "/")
    return os.path.isdir(folder) and not is_ours and not _OF_INSTALLED_CODE.search(folder)


def editable_installs(search_path: list[str]) -> Iterator[str]:
    """Yield the folders of the projects that are installed in place, as by `pip install -e`."""
    for folder in search_path:
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = sorted(os.listdir(folder), key=lambda name: name.endswith(".pth"))  # a whole project before its src
        for name in (name for name in names if _OWN_DISTRIBUTION not in name):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                if name.endswith(".dist-info"):  # see "Recording the Direct URL Origin" at packaging.python.org
                    with open(os.path.join(folder, name, "direct_url.json"), "rb") as file:
                        origin = json.load(file)
                    if origin["dir_info"].get("editable"):
                        yield unquote(origin["url"].removeprefix("file://"))
                elif name.endswith(".pth"):
                    with open(os.path.join(folder, name)) as lines:
                        paths = [line.strip() for line in lines if not line.startswith(("#", "import"))]
                    yield from (os.path.join(folder, path) for path in paths if path)
