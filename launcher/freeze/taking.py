"""Taking the frozen copy of a job's code and settings into memory. This reads the project, and so may block.

The files are those that `--sync` would send from the working folder, from the script's, from the checkout around them,
from PYTHONPATH and from editable installs, and those that the command line names.
"""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from ..archive import git
from ..archive.copies import Origin
from ..config.job import Job, working_folder
from ..errors import LaunchError
from ..node.freeze import naming
from ..node.freeze.selection import NoRules, Rules, Selection, TooLarge
from ..node.rank.journal import canonical
from ..node.system.paths import is_home_or_root
from ..node.wire.frozen import MAYBE_OUTPUT, SETTINGS, UNSERVED, Listing
from ..sync.ignoring import LAUNCHIGNORE, IgnoreRules
from . import roots


class Taken(NamedTuple):
    """A copy in memory."""

    listing: Listing
    contents: dict[str, bytes]  # by digest
    origin: Origin
    warnings: list[str]


def source_of(job: Job) -> str:
    """Return the job's working folder as this machine has it, or "" if only the hosts do."""
    folder = working_folder() if job.syncs else job.cwd
    return os.path.realpath(folder) if os.path.isdir(folder) else ""


def take(job: Job, folder: str, search_path: list[str]) -> Taken:
    """Read the code of a job whose working folder is `folder` here, and whose interpreter has that search path."""
    origin, warnings = Origin(time.time(), job.title, named_by(job, folder)), []
    if not folder:
        return Taken(Listing("", [], {}, {}), {}, origin, [])
    named = naming.named_in(_words_of(job), folder)
    selection = Selection(
        folder, named, left_out={roots.OWN_PACKAGE, *map(canonical, map(os.path.abspath, job.env_file))}
    )
    script = ""
    if job.mode == "script" and job.target:
        script = os.path.join(folder, job.title.removeprefix(job.cwd + "/"))
        selection.add_script(script)
    selection.read_ahead(folder)
    top = git.top_of(folder)
    others = [
        *([os.path.realpath(script if os.path.isdir(script) else os.path.dirname(script))] if script else []),
        *(() if job.syncs else named.settings),
        *roots.editable_installs(search_path),
        *roots.python_path(job, folder),
    ]
    wanted = [folder, *filter(roots.is_the_users, map(os.path.realpath, others))]
    # A script may reach into the rest of its checkout. That is no loss to speak of if it is too large.
    for root in dict.fromkeys([*wanted, *([top] if top and roots.is_the_users(top) else [])]):
        try:
            selection.add_root(root, NoRules() if is_home_or_root(root) else _rules_for(root, job))
        except TooLarge as why:
            fix = (
                "Give the project a folder of its own"
                if is_home_or_root(root)
                else f"List what is not code in {LAUNCHIGNORE}"
            )
            then = "Of it, only the script and the settings that the command names are kept as they are now"
            warnings += [f"{root} is too large to freeze, since {why}. {then}. {fix}, or add --no-freeze."] * (
                root in wanted
            )
    selection.add_named_files(anywhere=not job.syncs)  # what --sync leaves out must not reach a host this way
    return Taken(selection.listing, selection.contents, origin, warnings)


def named_by(job: Job, folder: str) -> list[str]:
    """List the paths that a job's command line names as code or settings."""
    named = naming.named_in([job.secrets.mask(word) for word in _words_of(job)], folder) if folder else None
    return [path for path in (*named.settings, *named.others) if path.endswith(naming.ENDINGS)] if named else []


def _rules_for(root: str, job: Job) -> Rules:
    try:
        return IgnoreRules(root, job.env_file)
    except LaunchError:  # an ignore file that cannot be read must not end a job that does not --sync
        return NoRules()


def _words_of(job: Job) -> list[str]:
    """List all words that may name a file. A variable counts as NAME=VALUE, and launch's own folders as outputs."""
    words = [job.title] if job.mode == "program" else []
    words += job.args if isinstance(job.target, str) else ()
    words += job.prepare if isinstance(job.prepare, tuple) else ()
    words += (f"{each.name}={each.value}" for each in job.settings)
    words += (f"{name}={value}" for name, value in job.dialect.rank_env.items())
    return words + [f"--output={path}" for path in (job.prepare_dir, job.log_dir, job.report) if path]


def without_settings(listing: Listing) -> Listing:
    """Return a listing in which no settings are held back, for a job that waits for another, which may write them."""
    files = {
        path: file._replace(doubt=MAYBE_OUTPUT) if SETTINGS <= file.doubt < UNSERVED else file
        for path, file in listing.files.items()
    }
    others = {folder: [name for name in names if name != "."] for folder, names in listing.others.items()}
    return listing._replace(files=files, others=others)
