"""Deciding which files are a project's code, for `--sync`, for its frozen copy, and for comparing it with the hosts'.

`.launchignore` has the first say. Then launch leaves out environments and caches, git's ignore files apply to all that
git does not track, and what usually holds credentials is left out too. This runs on the launching machine. pathspec
matches single patterns, and the nesting of folders and ignore files is done here.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from ..archive import git
from ..node.sync.listing import is_an_environment
from ..node.system.paths import folders_above
from ..node.wire.manifest import STATE
from ..text.files import read_lines

if TYPE_CHECKING:
    import pathspec

LAUNCHIGNORE = ".launchignore"
_IGNORED_BY_DEFAULT = ("__pycache__", ".ssh")
_FETCHED_PREFIX = "fetched-"  # of the folders that `launch fetch` makes
# Names such as .env, .env.local (but not .env.example), .netrc, .aws, secrets.yaml and hf_token.txt.
_CREDENTIALS = re.compile(
    r"\.env(rc|\.(?!example$|sample$|template$).+)?|.+\.env|[._]netrc|\.(aws|azure|kube|docker|gnupg|git-credentials)"
    r"|\.(pypirc|npmrc|pgpass|s3cfg|boto|huggingface|kaggle|secrets?)|(kaggle|credentials|secrets)\.(json|ya?ml|toml)"
    r"|\.?(hf|wandb|openai|github|api|access|auth)[_-](api[_-])?(token|key)(\.txt)?"
)
_NOT_LITERAL = re.compile(r"\\.|\[.*\]|[*?/!\s]")  # the parts of a pattern that are not plain text
_ONLY_FOLDERS = re.compile(r"(?<=[^!])/ *$")  # the final slash of a pattern such as build/


class _PatternFile:
    """The patterns of one ignore file. `folder` is where they count from, with a slash at its end."""

    def __init__(self, folder: str, file: str) -> None:
        self.folder = folder
        self.lines = read_lines(file, "ignore file") if os.path.isfile(file) else []
        # Each pattern with its longest piece of plain text, which a path must contain for the pattern to be tried.
        # Trying every pattern on every path would take longer than reading the files.
        self._by_literal = [(max(_NOT_LITERAL.split(line), key=len), line) for line in self.lines if line.strip()]

    def ignore(self, path: str) -> bool | None:
        """Tell whether this file ignores a path, or return None if no pattern is about it.

        A folder's path ends in a slash.
        """
        below = path[len(self.folder) :].rstrip("/")
        lines = tuple(line for literal, line in self._by_literal if literal in below)
        return _spec_of(lines, for_folders=path.endswith("/")).check_file(below).include if lines else None


@functools.lru_cache(1024)
def _spec_of(lines: tuple[str, ...], for_folders: bool) -> pathspec.GitIgnoreSpec:
    """Compile patterns for asking about either files or folders.

    git judges each step of a path by itself, and pathspec the whole path. So a folder is asked about as if it were a
    file: the patterns for folders lose their final slash, and are left out when asking about files.
    """
    import pathspec  # here, since every job asks these rules, and few have a path that a pattern could match

    fitting = (_ONLY_FOLDERS.sub("", line) for line in lines if for_folders or not _ONLY_FOLDERS.search(line))
    return pathspec.GitIgnoreSpec.from_lines(filter(_is_a_pattern, fitting))


class IgnoreRules:
    """All the rules that say what is left out of the project in `root`, from which paths count.

    Ask about a folder before what it holds, since the answers depend on that. `env_files` are the job's files of
    variables, which count as credentials.
    """

    def __init__(self, root: str, env_files: Iterable[str] = ()) -> None:
        self.credentials: dict[str, None] = {}  # the paths left out only because they usually hold secrets
        self._env_files = {os.path.relpath(os.path.realpath(path), os.path.realpath(root)) for path in env_files}
        self._root = os.path.realpath(root).rstrip("/") + "/"
        self._launchignore = _PatternFile(self._root, self._root + LAUNCHIGNORE)
        self._rules = {"": [_PatternFile(self._root, self._root + ".gitignore"), *self._outer_rules()]}
        listed = git.git(root, "ls-files", "-z", "--cached") if git.top_of(root) else b""
        self._tracked = set(os.fsdecode(listed).split("\0"))
        asked_for = (line[1:].strip().strip("/") for line in self._launchignore.lines if line.startswith("!"))
        # The folders that lead to a tracked file or to a `!` line. They are entered even if they are ignored.
        self._on_the_way = {folder for path in (*self._tracked, *asked_for) for folder in folders_above(path)}
        self._passed_through: set[str] = set()  # ignored folders that hold an exception
        self._taken_back: set[str] = set()  # folders that a `!` line has taken back from git's rules

    def is_tracked(self, path: str) -> bool:
        return path in self._tracked

    def is_asked_for(self, path: str) -> bool:
        """Tell whether a `!` line of `.launchignore` names this path."""
        return self._launchignore.ignore(self._root + path) is False

    def skips(self, path: str, holds: Collection[str] | None = None) -> bool:
        """Tell whether a path is left out. `holds` are the names in it, if it is a folder."""
        folder, name = os.path.split(path)
        full = self._root + path + ("" if holds is None else "/")
        if name == ".git" or name == ".launch" or name.startswith(".launch-"):
            return True
        if holds and ".launch" in holds and os.path.isdir(full + STATE):  # the target of another sync
            return True
        if (by_launchignore := self._launchignore.ignore(full)) is not None:
            if not by_launchignore and (folder in self._passed_through or _ignore(self._rules_in(folder), full)):
                self._taken_back.add(path)
            return by_launchignore
        if name in _IGNORED_BY_DEFAULT or (
            holds is not None and (is_an_environment(holds) or path.startswith(_FETCHED_PREFIX))
        ):
            return True
        is_ignored = folder not in self._taken_back and (
            folder in self._passed_through or _ignore(self._rules_in(folder), full)
        )
        if path in self._tracked:
            return False
        if not is_ignored:
            if folder in self._taken_back:
                self._taken_back.add(path)
            if not (_CREDENTIALS.fullmatch(name) or path in self._env_files):
                return False
            self._taken_back.discard(path)
            if path not in self._on_the_way:
                self.credentials[path] = None
        # The path is ignored, or holds credentials. It is still entered if something below it is wanted.
        if path in self._on_the_way:
            self._passed_through.add(path)
        return path not in self._on_the_way

    def skips_file(self, path: str) -> bool:
        """Tell whether a file is left out, where nobody has asked about its folders yet."""
        return any(self.skips(folder, ()) for folder in reversed(list(folders_above(path)))) or self.skips(path)

    def _rules_in(self, folder: str) -> list[_PatternFile]:
        """List git's ignore files that apply in a folder, the nearest first."""
        if folder not in self._rules:
            here = _PatternFile(f"{self._root}{folder}/", f"{self._root}{folder}/.gitignore")
            outer = self._rules_in(os.path.dirname(folder))
            self._rules[folder] = [here, *outer] if here.lines else outer
        return self._rules[folder]

    def _outer_rules(self) -> list[_PatternFile]:
        """List git's ignore files above the project, and the user's global one.

        They do not count if they leave out the project's whole folder.
        """
        top = git.top_of(self._root)
        if not top:
            return []
        above = [folder for folder in folders_above(self._root[:-1]) if len(folder) >= len(top)]
        rules = [_PatternFile(folder + "/", folder + "/.gitignore") for folder in above]
        configured = git.git(top, "config", "--path", "core.excludesFile").strip()
        usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
        rules += (
            _PatternFile(top + "/", file) for file in (top + "/.git/info/exclude", os.fsdecode(configured) or usual)
        )
        return [] if above and _ignore(rules, self._root) else rules


def _is_a_pattern(line: str) -> bool:
    """Tell whether a line is well formed. One that is not is passed over, as git does."""
    import pathspec

    try:
        pathspec.GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _ignore(rules: Iterable[_PatternFile], path: str) -> bool:
    """Tell whether a path is ignored, by the first of these files that has a pattern about it."""
    return next((said for each in rules if (said := each.ignore(path)) is not None), False)
