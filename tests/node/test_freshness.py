"""Finished preprocessing is skipped exactly when it is up to date."""

import contextlib
import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys

import pytest
from preprocessing import MAPS, Project
from samples import IDLE

pytestmark = pytest.mark.slow  # each starts many jobs

NOT_ABOUT_DATA = {
    "WANDB_NAME": "b", "EXP_NAME": "b", "CUDA_LAUNCH_BLOCKING": "1", "UNRELATED": "1", "PBS_JOBID": "7",
    "TERM": "vt100",
}  # fmt: skip


def test_the_variables_that_it_reads_count_and_their_values_are_not_stored(here):
    work = """
import tempfile
os.environ.get("DATA_PATH"), os.getenv("EOS_TOKEN"), "SLURM_ARRAY" + "_TASK_ID" in os.environ
tempfile.TemporaryFile()
subprocess.run([sys.executable, "-c", "import os; os.environ.get('IN_A_CHILD')"], check=True)
"""
    for name in ("job1", "job2", "empty"):
        (here / name).mkdir()
    project = Project(here, work=work, env={"TMPDIR": str(here / "job1"), "DATA_PATH": "hush1"})
    assert project.redone()
    (here / "job1").rmdir()
    project.env["TMPDIR"] = str(here / "job2")
    longer_path = {"PATH": f"{here / 'empty'}:{here.env['PATH']}", "PYTHONPATH": "empty"}
    assert project.is_skipped("--env", "WANDB_PROJECT=a", "--env", "DATA_PATH", env=NOT_ABOUT_DATA | longer_path)
    project.env |= dict.fromkeys(("DATA_PATH", "EOS_TOKEN", "SLURM_ARRAY_TASK_ID", "IN_A_CHILD"), "hush2")
    assert project.redone()
    assert project.said.count("the variable") == 4
    assert project.is_redone_since(
        "the variable EOS_TOKEN changed", "--env-file", here.write("vars", "EOS_TOKEN=hush3")
    )
    assert not any(b"hush" in path.read_bytes() for path in (here / "c/.launch").iterdir())


@pytest.mark.parametrize(
    ("command", "variable", "others_count"),
    [
        ("bash -c 'python mk.py ${vocab:-100}'", "vocab", False),
        ("sh site-packages/tool", "VOCAB", False),
        ("sh run.sh", "SLURM_ARRAY_TASK_ID", False),
        ("bash -c 'python mk.py; n=VO; n+=CAB; echo ${!n}'", "VOCAB", True),
        ("python -I mk.py", "VOCAB", True),
        ("python -c 'import mk, os; dict(os.environ)'", "VOCAB", True),
    ],
)
def test_variables_that_are_read_unseen(here, command, variable, others_count):
    here.write("run.sh", "python mk.py $SLURM_ARRAY_TASK_ID")
    here.write("site-packages/tool", "#!/bin/sh\npython mk.py $VOCAB $TERM")
    project = Project(here, command)
    assert project.redone()
    others = {name: value for name, value in NOT_ABOUT_DATA.items() if not (others_count and name == "UNRELATED")}
    assert project.is_skipped(env=others)
    assert project.is_redone_since(f"the variable {variable} changed", env={variable: "2"})


def test_all_that_make_a_shell_and_their_children_read(here):
    here.env |= {"PATH": f"{here / 'bin'}:{here.env['PATH']}"}
    here.write("Makefile", "data:\n\t@mk")
    here.write(
        "bin/mk", '#!/bin/sh\ncat "$(echo a).txt"; cd deep; PYTHONPATH=../lib/site-packages python ../far.py', True
    )
    here.write("far.py", "import os, importlib; importlib.import_module('tok' + 'enizer'); os.chdir('..'); import mk")
    for name in ("a.txt", "deep/unused", "lib/site-packages/tokenizer/__init__.py", "other/mk"):
        here.write(name, "")
    project = Project(here, "make data")
    assert project.redone()
    for name in ("Makefile", "bin/mk", "a.txt", "mk.py"):
        project.edit(name)
    assert project.redone()
    assert all(name in project.said for name in ("Makefile", "bin/mk", "a.txt", "mk.py")), project.said
    project.edit("lib/site-packages/tokenizer/__init__.py")
    assert project.is_redone_since("the package tokenizer changed")
    project.edit("deep/unused")
    here.write("lib/site-packages/unrelated.py", "")
    assert project.is_skipped()
    here.write("other/mk", "#!/bin/sh\npython mk.py", executable=True)
    assert project.is_redone_since("the variable PATH changed", env={"PATH": f"{here / 'other'}:{here.env['PATH']}"})


def test_vanished_output_is_made_again_and_other_files_may_come_and_go(here):
    here.write("c/checkpoint-1", "")
    project = Project(here)
    assert project.redone()
    (here / "c/checkpoint-1").rename(here / "c/checkpoint-2")
    assert not project.redone()
    (here / "c/shards/0.bin").unlink()
    assert project.redone() and "since c/shards/0.bin vanished" in project.said
    here.spawn("sh", "-c", "rm -rf c/*").ends()
    assert [project.redone(), project.redone()] == [True, False]


@pytest.mark.parametrize(
    ("folder", "pattern"), [("data/cache", "data/*"), ("data/cache", "data/**"), ("data/c", "data"), ("data", "data")]
)
def test_its_own_output_never_counts(here, folder, pattern):
    here.write("data/raw.txt", "a")
    project = Project(here, f"mk.py {folder}/shards/0.bin", "--prepare-input", pattern, folder=folder)
    assert [project.redone(), project.redone()] == [True, False]
    project.edit("data/raw.txt")
    assert [project.redone(), project.redone()] == [True, False]


def test_what_the_command_does_to_its_own_files(here):
    work = """
import sqlite3, shutil, tempfile
open("prep.log", "a").write("x")
os.makedirs("logs", exist_ok=True)
print(sqlite3.connect("words.db").execute("select * from words").fetchall(), os.listdir("c"))
count = int(open("count").read())
open("count", "w").write(str(count + 1))
with tempfile.TemporaryDirectory(dir=".") as staging:
    os.symlink(os.path.abspath("raw.txt"), staging + "/linked")
    shutil.copy(staging + "/linked", staging + "/copy")
    os.rename(staging + "/copy", "c/raw")
"""
    words = "import sqlite3, sys; sqlite3.connect('words.db').executescript(sys.argv[1])"
    here.spawn(sys.executable, "-c", words, "create table words(word)").ends()
    here.write("count", "0")
    here.write("raw.txt", "a")
    project = Project(here, work=work)
    assert project.redone()
    here.spawn("sh", "-c", "rm -r logs prep.log; touch c/checkpoint").ends()
    assert project.is_skipped()
    here.spawn(sys.executable, "-c", words, "insert into words values('a')").ends()
    here.write("count", "7")
    project.edit("raw.txt")
    assert project.is_redone_since("words.db, count and raw.txt changed")
    assert project.is_skipped()


def test_an_output_that_was_cut_is_made_again_by_a_command_that_skips_what_exists(here):
    project = Project(here, work="os.path.exists('c/data') or open('c/data', 'w').write('whole')")
    assert project.redone()
    here.write("c/data", "")
    assert project.is_redone_since("c/data changed")
    assert (here / "c/data").read_text() == "whole"


def test_what_a_command_has_wrongly_skipped_is_said_at_every_job(here):
    work = "[ -e c/done ] && exit; [ -e c/data ] || { echo $V >c/data; [ -z $FAIL ] || exit 1; }; touch c/done"
    project = Project(here, f"sh -c 'echo x >>runs; {work}'")

    def is_doubted(words):
        for expected in (True, False):
            assert project.redone() == expected
            assert words in project.said
        project.redone("--prepare-force")
        assert project.is_skipped()
        return "warning" not in project.said

    project.start(env={"FAIL": "1"}).ends(1)
    assert is_doubted("a try that failed was writing c/data, which may be cut short, and --prepare kept it")
    project.env = {"V": "2"}
    assert is_doubted("the variable V changed, but --prepare kept c/data and c/done of an earlier run")
    here.write("c/data", "damaged")
    assert is_doubted("c/data changed after it was made, and --prepare kept it")
    (here / "c/data").unlink()
    assert is_doubted("c/data vanished, and --prepare did not make it again")


def test_so_is_a_file_that_was_being_written_when_all_was_killed(here):
    work = "if not os.path.exists('c/data'): touch('c/data'); print('half'); time.sleep(999)"
    project = Project(here, work=work)
    project.start().sees("half")
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in here.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
    assert project.redone()
    assert "a try that failed was writing c/data, which may be cut short" in project.said


def test_inputs_and_outputs_that_are_easily_missed(here):
    work = """
import sqlite3, contextlib
with contextlib.closing(sqlite3.connect("rows.db")) as rows: rows.execute("select * from t").fetchall()
os.path.getmtime("dated"), print(os.environ.get("PBS_JOBID")), open("c/linked/data", "w").write("x")
os.system("cat ~/at-home >$TMPDIR/left; cat $TMPDIR/left")
"""
    for name in ("dated", "home1/at-home", "home2/at-home", "big/.keep", "job1/.keep", "job2/.keep", "project/c/.keep"):
        here.write(name, "")
    for name in ("dated", "runs", "mk.py"):
        (here / "project" / name).symlink_to(f"../{name}")
    (here / "project/c/linked").symlink_to("../../big")
    rows = sqlite3.connect(here / "project/rows.db", isolation_level=None)
    rows.executescript("pragma journal_mode=wal; create table t(a)")
    rows.close()
    env = {"HOME": str(here / "home1"), "TMPDIR": str(here / "job1"), "PBS_JOBID": "41"}
    project = Project(here, "mk.py", "--cwd", "project", work=work, env=env)
    assert project.redone()
    project.env |= {"TMPDIR": str(here / "job2"), "PBS_JOBID": "42"}
    assert project.is_skipped()
    (here / "big/data").unlink()
    assert project.is_redone_since(f"{here / 'big/data'} vanished")
    project.env["HOME"] = str(here / "home2")
    os.utime(here / "dated", (1, 1))
    with contextlib.closing(sqlite3.connect(here / "project/rows.db", isolation_level=None)) as rows:
        rows.execute("insert into t values(1)")
        assert project.is_redone_since(f"the variable HOME, rows.db-wal and {here / 'dated'} changed")


def test_old_shards_are_named_until_they_are_removed(here):
    project = Project(here, work="for n in range(int(os.environ['N'])): open(f'c/part-{n}', 'w').write('x')")
    assert project.redone(env={"N": "3"})
    project.env = {"N": "1"}
    for expected in (True, False):
        assert project.redone() == expected
        assert "left c/part-1 and c/part-2, which the latest did not write again" in project.said
    here.spawn("rm", "c/part-1", "c/part-2").ends()
    assert project.is_skipped()
    assert "warning" not in project.said


def test_what_an_earlier_run_or_a_failed_try_has_read_still_counts(here):
    work = """
if not os.path.exists("stage1"): open("stage1", "w").write(open("raw.txt").read())
open("stage1"); sys.exit(os.path.exists("fail"))
"""
    here.write("raw.txt", "a")
    here.write("fail", "")
    project = Project(here, work=work)
    project.start().ends(1)
    (here / "fail").unlink()
    assert project.redone()
    assert project.notices("raw.txt")
    doubt = "raw.txt changed, but --prepare kept stage1 of an earlier run"
    assert doubt in project.said
    assert project.is_skipped()
    assert doubt in project.said
    (here / "stage1").unlink()
    assert project.redone()
    assert "warning" not in project.said


def test_another_checkout_shares_the_work_while_it_has_the_same_files(here):
    project = Project(here, folder=here / "c", work=f"open('cfg.yaml'), open({str(here / 'corpus')!r})")
    for name in ("cfg.yaml", "corpus"):
        here.write(name, "a")
    assert project.redone()
    (here / "copy").mkdir()
    for name in ("mk.py", "cfg.yaml", "corpus"):
        shutil.copy(here / name, here / "copy")
    (here / "copy/runs").symlink_to("../runs")
    assert project.is_skipped("--cwd", "copy")
    project.edit("corpus")
    assert project.is_redone_since("corpus changed", "--cwd", "copy")


def test_a_file_too_large_to_hash_counts_as_changed_once_it_may_have(here):
    here.spawn("truncate", "-s", "65M", "corpus").ends()
    project = Project(here, work="open('corpus').read(1)")
    assert [project.redone(), project.redone()] == [True, False]
    before = (here / "corpus").stat()
    with open(here / "corpus", "r+b") as file:
        file.write(b"x")
    os.utime(here / "corpus", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.is_redone_since("corpus changed")


def test_a_function_is_stale_once_a_module_that_it_uses_has_changed(here):
    call = """
        import launcher, helper
        launcher.run(None, prepare=lambda: print(helper.V), prepare_dir="c", prepare_only=True)
    """
    ran = [bool(here.write("helper.py", f"V = {value}") and here.python(call).out) for value in (1, 1, 22)]
    assert ran == [True, False, True]


def test_the_facts_are_of_what_ran(here):
    here.write("cfg.yaml", "")
    here.write("corpus/a", "")
    project = Project(here, work="open('cfg.yaml'), os.listdir('corpus'); print('working'); wait_for('go')")
    first = project.start().sees("working")
    second = project.start().sees("which is preprocessing")
    project.edit("cfg.yaml")
    here.write("corpus/b", "")
    (here / "go").touch()
    first.ends()
    assert "since cfg.yaml and the files in corpus changed" in second.ends().err
    assert project.is_skipped()


def test_a_command_that_remakes_its_folder_keeps_its_turn(here):
    remake = "import shutil; shutil.rmtree('c'); os.mkdir('c'); touch('c/a'); print('working'); wait_for('go')"
    project = Project(here, work=remake)
    first = project.start().sees("working")
    second = project.start().sees("which is preprocessing")
    (here / "go").touch()
    first.ends()
    assert "up to date" in second.ends().err
    assert (here / "runs").read_text() == "x"
    assert not list(here.path.glob(".launch*"))


def test_a_running_job_shares_its_work_or_the_refusal_says_what_changed(here):
    project = Project(here, work="os.getenv('A')")
    here.start(*project.words, here.script(IDLE)).sees("] up")
    assert project.is_skipped("--env", "WANDB_NAME=other")
    assert "since the variable A changed" in project.start("--env", "A=1").ends(125).err


def test_prepare_only_starts_no_rank_on_any_host(hosts):
    lab = hosts(2)
    lab.script("touch(os.uname()[1])", "mk.py")
    job = lab.launch("--hosts", "node[1-2]:2", "--prepare-only", "--prepare", "mk.py", lab.script("touch('rank')"))
    assert [(lab / name).exists() for name in ("node1", "node2", "rank")] == [True, True, False]
    assert (job.report["ok"], job.report["ranks"]) == (True, [])
    assert "--prepare-only" in lab.command("ps", "-a").out


READER = """
import glob, pathlib, helper
try: import optional
except ImportError: pass
for folder, _, names in os.walk("corpus", followlinks=True):
    for name in names: open(f"{folder}/{name}").read()
[path.read_text() for path in pathlib.Path("loose").glob("*.txt")]
os.path.exists("flags/extra"), os.getenv("VOCAB"), open("current/0.txt").read()
subprocess.run("cat piped/*", shell=True, check=True, stdout=subprocess.DEVNULL)
"""


@pytest.mark.parametrize("seed", range(2))
def test_any_change_to_what_it_read_redoes_the_work_and_no_other_does(here, seed):
    chance = random.Random(seed)
    places = ("corpus", "corpus/deep", "elsewhere", "loose", "piped")

    def text():
        return f"# {chance.random():.9f}"

    for place in (*places, "v1", "v2", "unread", "flags", "lib"):
        for number in range(3):
            here.write(f"{place}/{number}.txt", text())
    here.write("lib/helper.py", "")
    (here / "corpus/linked").symlink_to("../elsewhere")
    (here / "current").symlink_to("v1")
    here.env["PYTHONPATH"] = "lib"
    project = Project(here, work=READER)

    def rewrite(path):
        before = path.stat()
        path.write_text(text())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def swap(one, other):
        one.rename(here / "aside")
        other.rename(one)
        (here / "aside").rename(other)

    def toggle(name):
        (here / name).unlink() if (here / name).exists() else here.write(name, "")

    def relink():
        subprocess.run(["ln", "-sfn", {"v1": "v2", "v2": "v1"}[os.readlink(here / "current")], here / "current"])

    changes = [
        lambda one, _: rewrite(one),
        lambda one, _: one.rename(one.with_stem(one.stem + "x")),
        lambda one, _: one.with_stem(str(chance.random())).write_text(text()),
        lambda one, _: one.unlink(),
        swap,
        lambda *_: project.edit(chance.choice(["mk.py", "lib/helper.py"])),
        lambda *_: toggle("flags/extra"),
        lambda *_: toggle("lib/optional.py"),
        lambda *_: relink(),
        lambda *_: project.env.update(VOCAB=text()),
        lambda *_: rewrite(here / "c/shards/0.bin"),
    ]
    harmless = [
        lambda one, _: os.utime(one, (1, chance.randrange(10**9))),
        lambda one, _: one.write_text(one.read_text()),
        lambda one, _: one.chmod(0o600),
        lambda *_: here.write(chance.choice(["loose/notes.md", "unread/0.txt", "flags/other", "c/checkpoint"]), text()),
        lambda *_: here.write(f"lib/{chance.choice(['train', 'utils'])}.py", text()),
        lambda *_: here.write(chance.choice(["slurm-7.out", "train.log", "nohup.out"]), text()),
        lambda *_: project.env.update({chance.choice([*NOT_ABOUT_DATA]): text()}),
    ]
    assert project.redone()
    for step in chance.sample(changes + harmless, len(changes + harmless)):
        files = sorted(path for place in places for path in (here / place).glob("*.txt"))
        step(*chance.sample(files, 2))
        assert project.redone() == (step in changes), ((changes + harmless).index(step), project.said)


def test_the_map_of_real_datasets(here):
    """The function's result is in the library's cache, which does not know what the function reads."""
    here.env |= {"HF_HOME": str(here / "cache/hf"), "HF_HUB_OFFLINE": "1"}
    project = Project(here, folder="cache/out", work=MAPS)
    here.write("stopwords", "the")
    here.write("helper.py", "END = ''")

    def shell(script):
        here.spawn("sh", "-c", script).ends()

    def result():
        return json.loads(here.spawn("cat", "cache/out/text").ends().out)

    def cached_files():
        return here.spawn("sh", "-c", "find cache/hf -name '*.arrow' -printf '%i\\n' | sort").ends().out

    shell("mkdir -p cache/corpus; printf 'the cat\\na dog\\n' >cache/corpus/a.txt")
    assert project.redone()
    assert result() == ["cat", "a dog", "the"]
    shell("touch cache/corpus/notes.md")
    here.write("slurm-1.out", "")
    assert project.is_skipped(env=NOT_ABOUT_DATA | {"SLURM_ARRAY_TASK_ID": "3"})

    here.write("stopwords", "a")
    here.write("helper.py", "END = '!'")
    assert project.is_redone_since("helper.py and stopwords changed")
    assert result() == ["the cat!", "dog!", "a"]
    assert project.is_skipped()

    before = cached_files()
    assert project.notices("mk.py")
    assert cached_files() == before != ""  # another job may have them mapped
    assert "warning" not in project.said

    shell("echo 'a bird' >cache/corpus/b.txt; echo 'an ant' >>cache/corpus/a.txt")
    assert project.redone()
    assert result() == ["the cat!", "dog!", "an ant!", "bird!", "a"]
    assert project.is_skipped()
