"""Which files `--sync` takes. git is the oracle for .gitignore."""

import os
import subprocess

import pytest

from launcher import LaunchError
from launcher.sync import snapshot
from launcher.sync.snapshot import Snapshot


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def fill(root, files):
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def git(root, *words):
    return subprocess.run(["git", "-C", root, *words], check=True, capture_output=True).stdout


def taken(root):
    return {item.path for item in Snapshot(str(root), "/elsewhere").items if item.kind != "folder"}


FILES = [
    "a.py", "a.log", "keep.log", "build/x.py", "build/keep.log", "src/build", "src/a.log", "src/data/x.bin",
    "src/data/y.py", "data/x.bin", "data/deep/y.py", "#odd", "with space ", "naïve.txt", "src/[x].py", "src/A.LOG",
]  # fmt: skip
PATTERNS = [
    "*.log\n!keep.log", "build/", "build", "/data", "data/*\n!data/deep", "*\n!*/\n!*.py", "**/data/**", "src/*/*.bin",
    "\\#odd\nwith space\\ ", "na?*ve.txt  ", "build/\n!build/x.py", "[\n*.log\n!\nx\\", "src/\\[x].py",
    "*.[lb][oi][gn]", "data/**", "src/**/", "*.log\n!src/",
]  # fmt: skip


@pytest.mark.parametrize("where", ["", "src/"])
@pytest.mark.parametrize("patterns", PATTERNS)
def test_gitignore_means_what_it_means_to_git(project, patterns, where):
    fill(project, FILES)
    fill(project, {".gitignore": "*.bin\n", where + ".gitignore": patterns})
    without_a_checkout = taken(project)
    git(project, "init")
    for folder in (project, project / "src"):
        listed = os.fsdecode(git(folder, "ls-files", "-zco", "--exclude-standard")).split("\0")[:-1]
        assert taken(folder) == set(listed)
    assert without_a_checkout == taken(project)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_ignore_file_may_be_saved_on_windows(project, encoding):
    fill(project, ["a.py", "données/x", "b.log"])
    fill(project, {".launchignore": "données/\r\n*.log\r\n.launchignore".encode(encoding)})
    assert taken(project) == {"a.py"}


def test_launchignore_outranks_git_and_a_tracked_file_outranks_gitignore(project):
    fill(project, ["data/big", "data/small.csv", "data/tracked", "notes.md", "local.py", "mine.tmp", "conf/deep/a"])
    fill(project, {".gitignore": "data/\nconf\n.*ignore", ".launchignore": "*.md\n!data/small.csv\n!conf/"})
    fill(project.parent, {".config/git/ignore": "*.tmp"})
    git(project, "init")
    git(project, "add", "-f", "data/tracked", "notes.md")
    fill(project, {".git/info/exclude": "local.py"})
    assert taken(project) == {"data/small.csv", "data/tracked", "conf/deep/a"}


def test_a_folder_that_an_outer_checkout_ignores_is_still_a_project(project):
    fill(project.parent, {".gitignore": "*", "project/a.py": ""})
    git(project.parent, "init")
    assert taken(project) == {"a.py"}


def test_environments_keys_and_launchs_own_files_stay_behind(project):
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\n"
    fill(
        project, ["a.py", "env/pyvenv.cfg", "env/x.py", "__pycache__/a.pyc", "fetched-1/node1/x", "out/.launch/sync/x"]
    )
    fill(project, {"cloud.pem": key, "test.pem": key, ".launchignore": "!test.pem\n.launchignore"})
    os.mkfifo(project / "pipe")
    assert taken(project) == {"a.py", "test.pem"}
    (project / "common").symlink_to("../common")
    (project / "same").symlink_to("env/../a.py")
    keys, links = (notice.text for notice in Snapshot(str(project), "/elsewhere").warnings())
    assert ("private keys: cloud.pem." in keys, links.endswith(": common")) == (True, True)


def test_too_much_is_refused_with_the_largest_named(project, monkeypatch):
    fill(project, ["a.py", "ckpt/model.pt", *(f"shards/{number}" for number in range(9))])
    os.truncate(project / "ckpt/model.pt", 3 << 30)
    with pytest.raises(LaunchError, match=r"limit is 512 MiB. Largest: ckpt/model.pt \(3 GiB\).*\.launchignore"):
        taken(project)
    monkeypatch.setattr(snapshot, "MOST_FILES", 10)
    with pytest.raises(LaunchError, match=r"at most 10 files.*shards"):
        taken(project)


def test_the_home_folder_and_a_copy_into_itself_are_refused(project):
    fill(project, ["src/a.py"])
    with pytest.raises(LaunchError, match="that is all of"):
        taken(project.parent)
    with pytest.raises(LaunchError, match="into its own src/"):
        Snapshot(str(project), str(project / "src"))


def test_credentials_are_left_out_and_named_unless_tracked_or_asked_for(project):
    secret = [".env", ".env.local", ".netrc", ".aws/credentials", "deep/.env", "tokens.txt"]
    fill(project, ["a.py", ".env.example", "tracked/.env", *secret])
    subprocess.run("git init -q; git add -f tracked/.env", shell=True, cwd=project, check=True)
    snapshot = Snapshot(str(project), "/elsewhere", env_files=[str(project / "tokens.txt")])
    assert {item.path for item in snapshot.items if item.kind == "file"} == {"a.py", ".env.example", "tracked/.env"}
    assert "secrets: .aws, .env, .env.local, .netrc, tokens.txt and 1 more" in next(snapshot.warnings()).text
    fill(project, {".launchignore": "!/.env\n!.aws/credentials"})
    assert taken(project) & set(secret) == {".env", ".aws/credentials", "tokens.txt"}


def test_a_service_accounts_key_and_a_token_file_are_left_out(project):
    key = '{\n  "type": "service_account",\n  "private_key": "-----BEGIN PRIVATE KEY-----\\nabc"\n}'
    fill(project, {"cloud-4f2a.json": key, "hf_token.txt": "x", "tokens.txt": "x", "config.json": "{}"})
    assert taken(project) == {"tokens.txt", "config.json"}
