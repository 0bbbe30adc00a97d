"""`--sync` into another folder of this machine, and over SSH."""

import json
import os
import shutil
import signal
import stat

import pytest
from harness import LAUNCH, REPORT, ROOT, wait_until
from samples import IDLE, THROTTLE

from launcher.node.sync.mirror import Mirror
from launcher.node.system.private_dir import NodeError
from launcher.sync.snapshot import Snapshot


def start(place, *words):
    options = "--report", REPORT, "--sync", "--cwd", place / "there"
    return place.spawn("env", "-C", "project", LAUNCH, *options, *words)


def tree(root):
    found = {str(path.relative_to(root)): path for path in root.rglob("*") if not path.is_dir() or path.is_symlink()}
    return {
        name: os.readlink(path) if path.is_symlink() else (path.read_bytes(), stat.S_IMODE(path.stat().st_mode))
        for name, path in found.items()
        if not name.startswith(".launch/") and "__pycache__" not in name
    }


def test_a_sync_mirrors_then_sends_only_changes_and_leaves_outputs(here):
    here.script("import lib; print(lib.X); touch('old/result'); touch('out/model')", "project/train.py")
    for name in ("lib.py", "old/a.py", "gone/b.py", "a b\n$(c)/\udcff.txt"):
        here.write(f"project/{name}", "X = 1")
    here.write("project/run.sh", "", executable=True)
    (here / "project/big").write_bytes(os.urandom(5 << 20))
    (here / "project/out").mkdir()
    (here / "project/link").symlink_to("/nowhere")
    assert "8 files sent (5 MiB)" in start(here, "train.py").ends().err
    outputs = {name: content for name, content in tree(here / "there").items() if name in ("old/result", "out/model")}
    assert tree(here / "there") == tree(here / "project") | outputs
    assert ": up to date" in start(here, "train.py").ends().err

    before = (here / "project/lib.py").stat()
    here.write("project/lib.py", "X = 2")
    os.utime(here / "project/lib.py", ns=(before.st_atime_ns, before.st_mtime_ns))  # its old .pyc would still fit
    (here / "project/run.sh").chmod(0o600)
    for folder in ("old", "gone"):
        shutil.rmtree(here / "project" / folder)
    job = start(here, "train.py").ends()
    assert ("1 file sent (5 B), 2 files removed" in job.err, job.out[-4:]) == (True, "] 2\n")
    assert tree(here / "there") == tree(here / "project") | outputs
    assert len(outputs) == 2
    assert not (here / "there/gone").exists()


def test_the_same_folder_is_left_alone(here):
    here.write("project/train.py", "")
    job = here.spawn("env", "-C", "project", LAUNCH, "--sync", "train.py").ends()
    assert "this same folder, so left alone" in job.err
    assert os.listdir(here / "project") == ["train.py"]


@pytest.mark.slow
def test_code_is_not_changed_under_a_running_job(here):
    here.script(IDLE, "project/train.py")
    here.write("project/other.py", "")
    first = start(here, "train.py").sees("] up")
    here.write("project/new.py", "")
    start(here, "new.py").ends()
    here.write("project/other.py", "print('changed')")
    assert "another job runs" in start(here, "other.py").ends(125).verdict["summary"]
    (here / "there/go").touch()
    first.ends()
    assert "changed" in start(here, "other.py").ends().out


def test_an_edit_on_the_host_stops_it_until_it_is_forced(here):
    here.write("project/train.py", "print('ours')")
    start(here, "train.py").ends()
    here.write("there/train.py", "print('edited')")
    verdict = start(here, "train.py").ends(125).verdict
    assert "train.py was changed there" in verdict["summary"]
    assert "--sync-force" in verdict["advice"][0]
    job = start(here, "--sync-force", "train.py").ends()
    [kept] = (here / "there/.launch/sync").glob("replaced-*/train.py")
    assert ("ours" in job.out, str(kept.parent) in job.err, kept.read_text()) == (True, True, "print('edited')")


def mirror(place, force=False, meanwhile=lambda: None, project="project"):
    snapshot = Snapshot(str(place / project), "/elsewhere")
    contents = {item.path: content for item, content in zip(snapshot.items, snapshot.contents, strict=True)}

    def fetch(files):
        meanwhile()
        return (contents[item.path] for item in files)

    return Mirror(str(place / "there"), snapshot.project, force).run(fetch)


def put(path, kind, outside):
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
    path.parent.mkdir(exist_ok=True)
    if kind == "link":
        path.symlink_to(outside)
    elif kind == "file":
        path.write_text("file")
    else:
        (path / "deep").mkdir(parents=True)
        (path / "deep/x.py").write_text("inside")


KINDS = ["file", "link", "folder"]


@pytest.mark.parametrize("before", KINDS)
@pytest.mark.parametrize("after", KINDS)
def test_a_path_may_change_its_kind_and_no_link_is_followed(here, before, after):
    here.write("outside/deep/x.py", "outside")
    for kind in (before, after):
        put(here / "project/thing", kind, here / "outside")
        assert mirror(here).set_aside_count == 0
        assert tree(here / "there") == tree(here / "project")
    assert (here / "outside/deep/x.py").read_text() == "outside"


@pytest.mark.parametrize(("ours", "theirs"), [(a, b) for a in KINDS for b in KINDS if a != b])
def test_what_is_in_the_way_on_the_host_is_never_lost(here, ours, theirs):
    here.write("outside/deep/x.py", "outside")
    put(here / "project/thing", ours, here / "outside")
    put(here / "there/thing", theirs, here / "outside")
    os.utime(here / "project/thing", (1, 1), follow_symlinks=False)
    before = tree(here / "there")
    with pytest.raises(NodeError, match="changed nothing: thing is"):
        mirror(here)
    assert tree(here / "there") == before
    aside = mirror(here, force=True).set_aside_in
    assert (tree(here / "there"), tree(here / aside)) == (tree(here / "project"), before)
    assert (here / "outside/deep/x.py").read_text() == "outside"


def test_only_what_a_sync_put_there_is_removed(here):
    for name in ("cloned.py", "edited.py", "stale.py", "synced.py", "moved/a.py"):
        here.write(f"project/{name}", "new")
    here.write("there/cloned.py", "new")
    os.utime(here / here.write("there/stale.py", "old"), (1, 1))
    assert mirror(here).set_aside == ["stale.py"]
    here.write("there/edited.py", "a result")
    (here / "there/moved").rename(here / "disk")
    (here / "there/moved").symlink_to(here / "disk")
    shutil.rmtree(here / "project")
    here.write("project/train.py", "")
    assert mirror(here).removed == 2
    assert set(tree(here / "there")) == {"cloned.py", "edited.py", "moved", "train.py"}
    assert (here / "disk/a.py").exists()


@pytest.mark.parametrize(("synced_before", "content"), [(True, "step 9000"), (False, "PK\0\0")])
def test_a_trial_run_on_the_laptop_does_not_replace_the_hosts_checkpoint(here, synced_before, content):
    here.write("project/train.py", "")
    if synced_before:
        mirror(here)
    os.utime(here / here.write("there/last.pt", content), (1, 1))
    here.write("project/last.pt", "step 2")
    with pytest.raises(NodeError, match="may be an output"):
        mirror(here)


def set_aside(place):
    return {path.name: path.read_text() for path in place.path.glob("there/.launch/sync/replaced-*/**/*.*")}


def test_what_is_ignored_after_it_was_synced_stays_and_what_was_deleted_is_set_aside(here):
    for name in ("data/shard.bin", "old.py", "train.py"):
        here.write(f"project/{name}", name)
    mirror(here)
    here.write("project/.launchignore", "data/")
    here.write("project/train.py", "edited")
    (here / "project/old.py").unlink()
    mirror(here)
    assert (here / "there/data/shard.bin").exists()
    assert set_aside(here) == {"old.py": "old.py"}


def test_another_project_in_the_same_folder_destroys_nothing_of_the_first(here):
    for name in ("model.py", "train.py"):
        here.write(f"project/{name}", "first")
    here.write("other/train.py", "second")
    mirror(here)
    assert mirror(here, project="other").set_aside == ["train.py"]
    assert set_aside(here) == {"model.py": "first", "train.py": "first"}


def test_a_script_given_by_its_full_path_runs_as_its_copy(here):
    here.write("project/train.py", "print(__file__)")
    assert "train.py" in start(here, "--dry-run", "train.py").ends().out.partition("1 file, 15 B: ")[2]
    assert start(here, here / "project/train.py").ends().out.endswith("/there/train.py\n")


def test_an_edit_while_files_are_on_their_way_is_noticed(here):
    here.write("project/a.py", "1")
    mirror(here)
    here.write("project/a.py", "2")
    with pytest.raises(NodeError, match="was changed there"):
        mirror(here, meanwhile=lambda: here.write("there/a.py", "edited"))
    assert (here / "there/a.py").read_text() == "edited"


def test_a_sync_cut_short_between_two_files_is_taken_up_again(here, monkeypatch):
    def write_both(text):
        for name in "ab":
            here.write(f"project/{name}.py", text)

    def one_then_fail(staged, path):
        monkeypatch.setattr("launcher.node.sync.mirror._put_in_place", lambda *_: 1 / 0)
        os.replace(staged, path)

    write_both("1")
    mirror(here)
    write_both("2")
    monkeypatch.setattr("launcher.node.sync.mirror._put_in_place", one_then_fail)
    with pytest.raises(ZeroDivisionError):
        mirror(here)
    monkeypatch.undo()
    write_both("3")
    assert mirror(here).set_aside_count == 0
    assert tree(here / "there") == tree(here / "project")


def test_a_ledger_of_version_1_opens_and_a_newer_one_is_refused(here):
    shutil.copytree(ROOT / "tests/released/synced-1", here / "there")
    here.write("project/train.txt", "new")
    assert vars(mirror(here)).items() >= {"files": 1, "removed": 1, "set_aside_count": 0}.items()
    here.write("there/.launch/sync/ledger.json", json.dumps({"version": 2}))
    with pytest.raises(NodeError, match="newer launch"):
        mirror(here)


def test_it_is_refused_where_nodes_start_themselves(here):
    words = "--sync", "--nnodes", 2, "--node-rank", 1, "--master-addr", "127.0.0.1", "train.py"
    assert "--sync needs a login" in here.command(*words, status=2).err


def test_ctrl_c_on_a_slow_link_leaves_nothing_half_written(hosts):
    lab = hosts(2)
    lab.write("project/train.py", "")
    (lab / "project/big").write_bytes(os.urandom(20 << 20))
    lab.sh("head", THROTTLE.replace("rate ", "rate 1"))
    job = start(lab, "--hosts", "node1,", "train.py")
    wait_until(lambda: list(lab.path.glob("there/.launch/sync/staging-*")), "the sync")
    job.signal(signal.SIGINT)
    job.ends(130)
    assert (tree(lab / "there"), sorted(os.listdir(lab / "project"))) == ({}, ["big", "train.py"])
    lab.sh("head", "tc qdisc del dev eth0 root")
    said = start(lab, "--hosts", "node[1-2]", "train.py").ends().err  # the two share that folder
    assert ("2 files sent" in said, "up to date" in said) == (True, True)
    assert not list(lab.path.glob("there/.launch/sync/staging-*"))
    lab.assert_clean()


def test_a_rented_host_keeps_its_own_path_and_a_full_disk_is_named(hosts):
    lab = hosts(1)
    lab.write("project/train.py", "import os; print(os.environ['PATH'], os.environ.get('VIRTUAL_ENV'))")
    own = lab.sh("head", "ssh node1 printenv PATH").strip()
    words = "env", "-C", "project", "PATH=/laptop/venv/bin:/usr/bin", "VIRTUAL_ENV=/laptop/venv", LAUNCH, "-H", "node1,"
    assert lab.spawn(*words, "--sync", "train.py").ends().out == f"[node1:0] /laptop/venv/bin:{own} None\n"
    (lab / "project/big").write_bytes(bytes(8 << 20))
    lab.control("shm", "node1", "4m")
    said = lab.spawn(*words, "--sync", "--cwd", "/dev/shm/code", "train.py").ends(125).err
    assert "cannot write /dev/shm/code: no space left" in said


def test_a_batch_job_fills_each_nodes_own_disk(hosts):
    lab = hosts(2, slurm=True)
    lab.write("project/train.py", "import os; print('in', os.getcwd())")
    words = "sbatch", "--nnodes", 2, "--wait", "--sync", "--cwd", "/tmp/scratch", "train.py"
    assert lab.spawn("env", "-C", "project", LAUNCH, *words).ends().out.count("in /tmp/scratch") == 2
