"""A restarted job runs the code and settings that it had when the command was typed, and reads what it has written."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
from harness import ROOT, wait_until

from launcher.node.freeze.writes import WriteWatch
from launcher.node.processes.command import memory_file

# The first attempt waits for the test's edits, and fails.
AGAIN = "if not ATTEMPT: print('up'); wait_for('go'); os._exit(1)\n"
SHOWS_THE_MODEL = "import model; print(json.dumps([model.X, open('config.json').read()]))"


def restarted(place, edit, *words, status=0, ranks=1, **options):
    job = place.start("--max-restarts", 1, *words, **options).sees("] up", ranks)
    # The copy is taken beside the start, and nobody is as quick with an edit as this test.
    wait_until(
        lambda: "--no-freeze" in words or "--cwd" in words or list(place.path.glob(".state/*/runs/*/code/index*"))
    )
    edit()
    (place / "go").touch()
    return job.ends(status)


def named(job, words):
    """List the files of each line that has these words."""
    lines = [line for line in job.err.splitlines() if words in line]
    return [re.findall(r"[\w/.]+\.(?:py|json|yaml|toml|sh)\b(?: \(\w+\))?", line) for line in lines]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def commit(place):
    (place / ".gitignore").write_text(".*\n")
    for words in ("init -q", "add .", "-c user.name=t -c user.email=t@example.invalid commit -qm t"):
        subprocess.run(["git", *words.split()], cwd=place.path, check=True)


READS_IN_EVERY_WAY = """
import concurrent.futures, glob, inspect, io, multiprocessing, pathlib, pickle, runpy
def in_a_worker():
    import lazy
    return [lazy.X, "old script"]
if __name__ == "__main__":
    AGAIN
    import colorsys, gone.deep, lazy, model
    def output(*words): return subprocess.run([sys.executable, *words], capture_output=True, text=True).stdout.strip()
    def worker(way):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(way)) as pool:
            return pool.submit(in_a_worker).result()
    print(json.dumps({
        "workers": [worker(way) for way in ("fork", "spawn", "forkserver")],
        "children": [output("child.py", "a"), output("-m", "child", "a"), output("-c", "import model; print(model.X)")],
        "modules": [model.X, gone.deep.X, hasattr(colorsys, "rgb_to_hsv"), runpy.run_path("model.py")["X"]],
        "source": inspect.getsource(model),
        "paths": [__file__, model.__file__, os.getcwd(), open("hparams.json").name],
        "settings": [json.load(open("hparams.json")), pathlib.Path("conf/db/a.yaml").read_text(),
                     io.open(os.path.abspath("net.toml"), "rb").read().decode(), os.path.getsize("hparams.json")],
        "listed": [sorted(os.listdir("conf/db")), sorted(glob.glob("conf/*/*")), os.path.exists("conf/db/new.yaml")],
        "open": pickle.loads(pickle.dumps(open)) is open,
    }))
    model.fail()
""".replace("AGAIN", AGAIN.strip())


@pytest.mark.parametrize("version", ["", "3.8", "3.14"], ids=["ours", "3.8", "3.14"])
def test_edits_removals_and_new_files_are_held_back_from_every_way_of_reading(here, version):
    python = version and subprocess.run([ROOT / "scripts/find-python", version], capture_output=True, text=True).stdout
    if version and not python:
        pytest.skip(f"there is no Python {version}: `scripts/find-python --install {version}` gets one")
    python = python.strip() or sys.executable
    model = "X = 'old'\ndef fail(): raise ValueError('as it was')\n"
    files = {
        "model.py": model, "lazy.py": "X = 'old'", "gone/__init__.py": "", "gone/deep.py": "X = 'old'", "run.sh": "old",
        "child.py": "import sys; print('old', __name__, *sys.argv[1:])", "hparams.json": '{"lr": 0.001}',
        "net.toml": "a = 'old'", "conf/db/a.yaml": "a: old", "conf/db/b.yaml": "b: old",
    }  # fmt: skip
    for name, text in files.items():
        here.write(name, text)
    here.script(READS_IN_EVERY_WAY)

    def edit():
        for name in (*files, "train.py"):
            (here / name).write_text("# a new line\n" + (here / name).read_text().replace("old", "new"))
        here.spawn(python, "-m", "compileall", "-q", "model.py", "lazy.py").ends()
        shutil.rmtree(here / "gone")
        (here / "conf/db/b.yaml").unlink()
        here.write("conf/db/new.yaml", "")
        here.write("colorsys.py", "")

    job = restarted(here, edit, "--python", python, "train.py", status=1)
    assert job.said()[0] == {
        "workers": [["old", "old script"]] * 3,
        "children": ["old __main__ a", "old __main__ a", "old"],
        "modules": ["old", "old", True, "old"],
        "source": model,
        "paths": [str(here / "train.py"), str(here / "model.py"), str(here.path), "hparams.json"],
        "settings": [{"lr": 0.001}, "a: old", "a = 'old'", 13],
        "listed": [["a.yaml", "b.yaml"], ["conf/db/a.yaml", "conf/db/b.yaml"], False],
        "open": True,
    }
    assert "def fail(): raise ValueError('as it was')" in job.verdict["traceback"]
    assert job.verdict["at"].startswith("model.py:2")
    [held] = named(job, "held back")
    assert held[:4] == ["child.py", "colorsys.py (new)", "conf/db/a.yaml", "conf/db/b.yaml (removed)"]
    assert named(job, "cannot be given the old version") == [["run.sh"]]
    assert here.spawn(python, "-c", "import model; print(model.X)").ends().out == "new\n"
    assert not list(here.path.glob(".node/*/jobs/*"))


WRITES_IN_EVERY_WAY = """
import ctypes, shutil
if not ATTEMPT:
    open("config.json", "w").write("new"); open("generated.py", "w").write("new")
    open("draft", "w").write("new"); os.replace("draft", "conf/renamed.yaml")
    os.mkdir("next"); open("next/a.yaml", "w").write("new"); shutil.rmtree("swapped"); os.rename("next", "swapped")
    subprocess.run("printf new >by_shell.py; printf new >fresh.py", shell=True); os.system("printf new >params.yaml")
    libc = ctypes.CDLL(None)
    for name in (b"cursor.json", b"latest.json", b"state.yaml", b"exp/checkpoint-5/config.json", b"mine/args.yaml"):
        libc.write(libc.open(name, os.O_WRONLY), b"new", 3)
    for _ in range(2): open("knobs.yaml").read()
    print("up")
    while open("knobs.yaml").read() != "new": time.sleep(0.02)
    wait_for("go"); os._exit(1)
print(json.dumps({name: open(name).read() for name in json.load(open("names"))}))
"""


@pytest.mark.parametrize("is_tracked", [False, True])
def test_what_the_job_writes_or_is_steered_by_is_never_stale(here, is_tracked):
    written = [
        "config.json", "generated.py", "conf/renamed.yaml", "swapped/a.yaml", "by_shell.py", "params.yaml",
        "latest.json", "state.yaml", "exp/checkpoint-5/config.json", "mine/args.yaml", "knobs.yaml", "data/part.json",
        "rows.json",
    ]  # fmt: skip
    for name in (*written, "hparams.json"):
        here.write(name, "[0]" if name == "rows.json" else "old")
    here.script(WRITES_IN_EVERY_WAY)
    if is_tracked:
        commit(here)
    written += [here.write("cursor.json", "old"), "fresh.py"]
    here.write("names", json.dumps([*written, "hparams.json"]))

    def edit():
        shell_ended = (here / "params.yaml").stat().st_ctime
        for name in ("knobs.yaml", "data/part.json", "rows.json"):
            here.write(name, "new")
        # A change within a tick of the clock from a program's end may still be that program's.
        wait_until(lambda: (here / here.write("hparams.json", "new")).stat().st_ctime > shell_ended + 0.5)

    job = restarted(here, edit, "train.py", "--output_dir", "mine")
    assert job.said()[0] == {**dict.fromkeys(written, "new"), "hparams.json": "old"}
    assert named(job, "held back") == [["hparams.json"]]
    assert named(job, "read as it now is") == [["by_shell.py", "cursor.json", "params.yaml"]]


def test_an_edit_in_the_middle_of_an_attempt_reaches_no_late_import_and_no_new_worker(here):
    for name in ("lazy.py", "of_the_worker.py", "made.py", "reloaded.py", "hparams.json"):
        here.write(name, "X = 'old'")
    here.script("""
        import concurrent.futures, importlib, multiprocessing, reloaded
        def work():
            import of_the_worker
            return of_the_worker.X
        if __name__ == "__main__":
            print("up"); wait_for("go")
            open("made.py", "w").write("X = 'by the job'")
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seen = [importlib.reload(reloaded).X, pool.submit(work).result()]
            import lazy, made
            print(json.dumps([*seen, lazy.X, made.X, open("hparams.json").read()]))
    """)
    job = here.start("train.py").sees("] up")
    wait_until(lambda: list(here.path.glob(".node/*/jobs/*/frozen-table.code")))
    for name in ("lazy.py", "of_the_worker.py", "reloaded.py", "hparams.json", "train.py"):
        here.write(name, "X = 'newer'")
    (here / "go").touch()
    assert job.ends().said()[0] == ["newer", "old", "old", "by the job", "X = 'newer'"]
    assert named(job, "held back") == [["train.py"], ["reloaded.py"], ["of_the_worker.py"], ["lazy.py"]]


def test_a_held_file_is_live_again_once_the_job_writes_it(here):
    here.write("config.json", "old")
    here.write("made.py", "X = 'old'")
    here.script(
        AGAIN + "seen = [open('config.json').read()]\n"
        "os.system('printf job >config.json'); open('made.py', 'w').write('X = \"job\"')\n"
        "import made; print(json.dumps([*seen, open('config.json').read(), made.X]))"
    )
    job = restarted(here, lambda: [here.write(name, "# edit") for name in ("config.json", "made.py")], "train.py")
    assert job.said()[0] == ["old", "job", "job"]


def test_with_nothing_changed_a_rank_is_left_as_it_is_and_no_freeze_runs_the_edit(here):
    here.write("model.py", "X = 'old'")
    here.script(
        AGAIN + "import model; ours = [name for name in os.environ if 'FROZEN' in name or name == 'PYTHONPATH']\n"
        "print(json.dumps([model.X, ours, type(open).__name__, type(os.stat).__name__]))"
    )
    job = restarted(here, lambda: (here / "model.py").touch(), "train.py")
    assert job.said()[0] == ["old", [], *["builtin_function_or_method"] * 2]
    assert "since the command was typed" not in job.err
    (here / "go").unlink()
    job = restarted(here, lambda: here.write("model.py", "X = 'newer'"), "--no-freeze", "train.py")
    assert job.said()[0][0] == "newer"


def test_a_module_an_editable_install_preloading_and_preprocessing(here):
    here.spawn(sys.executable, "-m", "venv", "--without-pip", "env").ends()
    [packages] = here.path.glob("env/lib/*/site-packages")
    (packages / "__editable__.lib-1.0.pth").write_text(f"{here / 'lib/src'}\n")
    (packages / "lib-1.0.dist-info").mkdir()
    (packages / "sitecustomize.py").write_text("OWN = True")
    names = (
        "lib/src/lib/__init__.py",
        "lib/src/lib/core.py",
        "work/app/early.py",
        "work/app/late.py",
        "work/config.json",
    )
    for name in names:
        here.write(name, "X = 'old'")
    here.script("import lib; open('config.json', 'w').write(lib.X + ' prepared')", "work/prep.py")
    here.script(
        AGAIN.replace("go", "../go") + "import lib.core, app.early, app.late\n"
        "print(json.dumps([lib.core.X, app.early.X, app.late.X, open('config.json').read()]))",
        "work/app/main.py",
    )

    def edit():
        wait_until(lambda: list(here.path.glob(".state/*/runs/*/code/index*")))
        for name in (*names[:4], "work/app/main.py", "work/prep.py"):
            here.write(name, "X = 'new'")

    words = "--python", "env/bin/python", "--cwd", "work", "--preload", "app.early,tokenize", "--prepare", "prep.py"
    job = restarted(here, edit, *words, "-m", "app.main")
    assert job.said()[0] == ["old", "old", "old", "old prepared"]
    [recorded] = here.path.glob(".state/*/runs/*/packages.json")
    assert json.loads(recorded.read_text())["packages"]["lib"] == "1.0"


def test_what_a_shell_prepares_is_not_held_back(here):
    for name in ("conf/data.yaml", "stats_config.json", "table.py"):
        here.write(name, "old")
    here.script("print(json.dumps([open(name).read() for name in sys.argv[1:]]))")
    wait = "until test -e .state/*/runs/*/code/index.json; do sleep .02; done"
    prepare = f"sh -c '{wait}; printf new | tee conf/data.yaml stats_config.json table.py'"
    job = here.launch("--prepare", prepare, "train.py", "conf/data.yaml", "stats_config.json", "table.py")
    assert job.said()[0] == ["new"] * 3


def test_each_node_of_a_job_without_ssh_holds_back_an_edit_during_preprocessing(here):
    here.write("model.py", "X = 'old'")
    here.write("config.json", "old")
    here.script("print('up'); wait_for('go'); open('config.json', 'w').write('job')", "prep.py")
    here.script(SHOWS_THE_MODEL)
    words = "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--prepare", "prep.py"
    jobs = [here.start(*words, "--prepare-dir", "d", "--node-rank", number, "train.py") for number in (0, 1)]
    wait_until(lambda: any("up" in job.out for job in jobs))
    wait_until(lambda: len(list(here.path.glob(".node/*/jobs/*/frozen-table.code"))) == 2)
    here.write("model.py", "X = 'newer'")
    (here / "go").touch()
    assert [job.ends().said() for job in jobs] == [{0: ["old", "job"]}, {1: ["old", "job"]}]


def test_the_home_folder_is_too_large_and_only_its_script_is_frozen(here):
    here.write("model.py", "X = 'old'")
    here.script(AGAIN + "import model; print(json.dumps(['old', model.X]))")
    edit = lambda: [here.write(name, "X = 'newer'") for name in ("train.py", "model.py")]  # noqa: E731
    job = restarted(here, edit, "train.py", env={"HOME": str(here.path)})
    assert f"warning: {here.path} is too large to freeze, since it is the home folder" in job.err
    assert job.said()[0] == ["old", "newer"]


def test_a_state_folder_that_cannot_be_written_changes_nothing(here):
    here.write("model.py", "X = 'old'")
    here.script("if not ATTEMPT: print('up'); wait_for('go'); os._exit(1)\nimport model; print(json.dumps([model.X]))")
    words = "--max-restarts", 1, "--prepare", "sleep 0.3", "train.py"
    job = here.start(*words, env={"XDG_STATE_HOME": str(here / here.write("a-file", ""))}).sees("] up")
    here.write("model.py", "X = 'newer'")
    (here / "go").touch()
    assert job.ends().said()[0] == ["old"]


def test_a_spare_gets_the_frozen_code_and_hears_what_other_hosts_wrote(hosts):
    lab = hosts(3)
    lab.write("model.py", "X = 'old'")
    lab.write("config.json", "old")
    lab.script(
        "if not ATTEMPT: RANK or open('config.json', 'w').write('job'); print('up'); wait_for('never')\n"
        + SHOWS_THE_MODEL
    )

    def edit():
        lab.write("model.py", "X = 'new'")
        lab.write("train.py", "raise SystemExit(3)")
        subprocess.run(["kill", str(lab.ssh_to("node2"))], check=True)

    job = restarted(
        lab, edit, "--hosts", "node[1-3]", "--nnodes", 2, "--node-timeout", 3, "--grace", 1, "train.py", ranks=2
    )
    assert job.said() == {0: ["old", "job"], 1: ["old", "job"]}
    assert "node3 takes its place" in job.err
    assert named(job, "held back") == [["model.py", "train.py"]]


def test_hosts_without_a_shared_folder_and_a_detached_job(hosts):
    lab = hosts(1)
    lab.write("model.py", "X = 'old'\n")
    lab.write("config.json", "old")
    lab.script(AGAIN + SHOWS_THE_MODEL)
    words = "--hosts", "node1,", "--max-restarts", 1, "--cwd", "/tmp/project"

    def edit_and_go_on():
        lab.sh("node1", "cd /tmp/project; echo \"X += ' edited'\" >>model.py; touch go")

    lab.write("secrets.yaml", "key: hush")
    run_id = lab.command("--detach", "--sync", *words, "train.py", "--config", "secrets.yaml").out.strip()
    job = lab.spawn("launch", "attach", run_id).sees("] up")
    edit_and_go_on()
    assert job.ends().said() == {0: ["old", "old"]}
    assert named(job, "held back") == [["model.py"]]  # and not what --sync has left out
    # Without --sync, the host's own files are the job's, whether this machine has the folder or not.
    for expected in ("old edited", "old edited edited"):
        lab.sh("node1", "rm /tmp/project/go")
        job = lab.start(*words, "--prepare", "sleep 0.3", "train.py").sees("] up")
        edit_and_go_on()
        assert job.ends().said() == {0: [expected, "old"]}
        lab.sh("head", "mkdir -p /tmp/project; cp *.py config.json /tmp/project")


@pytest.mark.parametrize(
    ("start", "counts"), [("subprocess.run('true')", True), ("subprocess.Popen('true').wait()", False)]
)
def test_all_the_time_of_a_long_program_counts_if_its_rank_does_nothing_but_wait(here, start, counts):
    """The process's clock jumps while the program runs."""
    journal = memory_file()
    watch = WriteWatch(journal)
    here.python(f"""
        from launcher.node.rank import journal
        journal.time = iter((1000, 1600)).__next__
        subprocess._USE_POSIX_SPAWN = False
        journal.Journal(*{watch.address!r}).watch()
        {start}
    """)
    assert any(span.began < 1300 < span.ended for span in watch.take_news().spans) == counts
    os.close(journal)
