"""Finished preprocessing is skipped exactly when it is up to date."""

import json
import os
import random
import re
import shutil
import sys

import pytest
from samples import IDLE

pytestmark = pytest.mark.slow  # each starts many jobs

WORK = """
open('runs', 'a').write('x')
os.makedirs(out := os.environ['LAUNCH_PREPARE_DIR'] + '/shards', exist_ok=True)
open(out + '/0.bin', 'w').write(os.urandom(8).hex())
"""
FAR = """
import importlib, os, sys
sys.path.append(os.path.join(os.path.dirname(__file__), "..", "src", "tools"))
sys.path.append(os.getcwd())
import clean
importlib.import_module("mk")
lambda: hydra.main(config_path="conf")
"""


class Project:
    def __init__(self, place, command="mk.py", *options, folder="c", work=""):
        self.place, self.words = place, ("--prepare", command, "--prepare-dir", folder, *options)
        place.script(WORK + work, "mk.py")
        place.write("runs", "")

    def start(self, *more, **options):
        return self.place.start("--prepare-only", *self.words, *more, **options)

    def redone(self, *more, **options):
        before = (self.place / "runs").read_text()
        self.said = self.start(*more, **options).ends().err
        worked = (self.place / "runs").read_text() != before
        assert ("up to date" in self.said) != worked
        return worked

    def edit(self, name):
        with open(self.place / name, "a") as file:
            file.write("\n# edited\n")

    def notices(self, name):
        self.edit(name)
        return self.redone() and f"since {name} changed" in self.said


def test_variables_count_and_their_values_are_not_stored(here):
    project = Project(here, "mk.py", "--env-file", here.write("vars", "VOCAB=hush1"))
    assert [project.redone("--env", f"TOKENIZER={value}") for value in ("hush2", "hush2", "hush3")] == [1, 0, 1]
    assert "since the variable TOKENIZER changed" in project.said
    assert not project.redone("--env", "TOKENIZER", env={"TOKENIZER": "hush3", "UNRELATED": "1"})
    assert project.redone()
    here.write("vars", "VOCAB=hush4")
    assert project.redone() and "VOCAB" in project.said
    assert not any(b"hush" in path.read_bytes() for path in (here / "c/.launch").iterdir())


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("mk.py cfg.yaml --words=a.txt,b.txt corpus", "cfg.yaml b.txt corpus/a"),
        ("bash bin/mk", "bin/mk mk.py cfg.yaml"),
        ("env A=1 nice mk", "bin/mk"),
        ("bash -c 'python mk.py < cfg.yaml && true'", "mk.py cfg.yaml"),
        ("python -m tools.make", "src/tools/make/__main__.py src/tools/clean.py mk.py"),
        (f"{sys.executable} -mtools.make", "src/tools/make/__main__.py"),
        ("python -c 'import mk'", "mk.py"),
        ("sh bin/roundabout.sh", "bin/far.py mk.py corpus/a src/tools/clean.py bin/conf/a"),
        ("make data", "Makefile mk.py a.txt"),
    ],
)
def test_the_program_however_it_is_named_and_what_it_names(here, command, names):
    here.env |= {"PATH": f"{here / 'bin'}:{here.env['PATH']}", "PYTHONPATH": "src"}
    here.write("bin/mk", '#!/bin/sh\npython "$(dirname "$0")/../mk.py" cfg.yaml', executable=True)
    here.write("src/tools/make/__main__.py", "from .. import clean\nimport mk")
    here.write("bin/roundabout.sh", 'D=${D:-corpus}; H=$(dirname "$0")\npython "$H/far.py" $D/a\ndate >>c/log')
    here.write("bin/far.py", FAR)
    here.write("Makefile", "S := mk.py\nother:\n\tpython src/tools/unused.py\ndata: a.txt\n\t@python $(S)")
    for name in ("bin/conf/a", "cfg.yaml", "a.txt", "b.txt", "corpus/a", "src/tools/clean.py", "src/tools/unused.py"):
        here.write(name, "")
    project = Project(here, command)
    assert project.redone()
    for name in names.split():
        project.edit(name)
        assert project.redone(), name
        assert re.search(f"since {name.removesuffix('/a')}(/a)? changed", project.said)
    project.edit("src/tools/unused.py")
    assert not project.redone()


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


def test_what_training_and_editors_write_nearby(here):
    here.write("data/raw/a", "")
    project = Project(here, "mk.py --output_dir out --data data", "--prepare-input", "data/raw", folder="out/c")
    assert project.redone()
    for name in ("out/checkpoint", "data/train.log", "data/raw/.a.swp"):
        here.write(name, "")
    assert not project.redone()
    assert "  from      mk.py" in here.command("--dry-run", "--prepare-only", *project.words).out


def test_an_exported_variable_that_the_code_reads_gets_a_warning(here):
    project = Project(here, work="os.environ['VOCAB']")
    assert [project.redone(env={"VOCAB": "a"}), project.redone(env={"VOCAB": "a"})] == [True, False]
    assert "warning" not in project.said
    assert not project.redone(env={"VOCAB": "b"}) and "pass --env VOCAB" in project.said


def test_a_function_is_stale_once_a_module_that_it_uses_has_changed(here):
    call = """
        import launcher, helper
        launcher.run(None, prepare=lambda: print(helper.V), prepare_dir="c", prepare_only=True)
    """
    ran = [bool(here.write("helper.py", f"V = {value}") and here.python(call).out) for value in (1, 1, 22)]
    assert ran == [True, False, True]


def test_a_named_file_that_the_command_writes(here):
    project = Project(here, "mk.py --log prep.log", work="open('prep.log', 'a').write('x')")
    assert [project.redone(), project.redone(), project.notices("mk.py"), project.redone()] == [1, 0, 1, 0]
    shutil.rmtree(here / "c")  # now only a second run shows that nobody else has changed that file
    assert [project.redone(), project.redone(), project.redone()] == [True, True, False]


def test_the_marker_is_of_what_ran(here):
    here.write("cfg.yaml", "")
    project = Project(here, "mk.py cfg.yaml", work="print('working'); wait_for('go')")
    first = project.start().sees("working")
    second = project.start().sees("which is preprocessing")
    project.edit("mk.py")
    project.edit("cfg.yaml")
    (here / "go").touch()
    first.ends()
    assert "since mk.py and cfg.yaml changed" in second.ends().err
    assert not project.redone()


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


def test_a_refusal_says_what_changed(here):
    project = Project(here)
    here.start(*project.words, here.script(IDLE)).sees("] up")
    assert "since the variable A changed" in project.start("--env", "A=1").ends(125).err


@pytest.mark.parametrize("difference", ["none", "variable", "named file", "emptied"])
def test_a_first_marker_counts_where_it_told_all(here, difference):
    here.write("prep.py", "raise SystemExit(9)\n")
    marker = {"version": 1, "fingerprint": "087b15576f9658d342628366", "token": "a1", "owner": "job 1225-0532-k3f9"}
    here.write("cache/data", "")
    here.write("cache/.launch/done.json", json.dumps(marker))
    os.utime(here / "cache/.launch/done.json", (1e9, 1e9))
    words = ["--prepare-only", "--prepare", "prep.py", "--prepare-dir", "cache"]
    if difference == "variable":
        words += ["--env", "A=1"]
    elif difference == "named file":
        words[2] += " " + here.write("cfg.yaml", "")
    elif difference == "none":
        assert "skipped" in here.launch(*words).err
        assert json.loads((here / "cache/.launch/done.json").read_text()).items() > marker.items()
    if difference in ("none", "emptied"):
        (here / "cache/data").unlink()
    assert "is redone, since" in here.launch(*words, status=9).err


def test_prepare_only_starts_no_rank_on_any_host(hosts):
    lab = hosts(2)
    lab.script("touch(os.uname()[1])", "mk.py")
    job = lab.launch("--hosts", "node[1-2]:2", "--prepare-only", "--prepare", "mk.py", lab.script("touch('rank')"))
    assert [(lab / name).exists() for name in ("node1", "node2", "rank")] == [True, True, False]
    assert (job.report["ok"], job.report["ranks"]) == (True, [])
    assert "--prepare-only" in lab.command("ps", "-a").out


@pytest.mark.parametrize("seed", range(2))
def test_any_change_redoes_the_work_and_no_change_skips_it(here, seed):
    chance = random.Random(seed)
    places = ("corpus", "corpus/deep", "elsewhere", "loose")
    for name in ("helper.py", "cfg.yaml", *(f"{place}/{n}.txt" for place in places for n in range(3))):
        here.write(name, f"# {chance.random():.9f}")
    (here / "corpus/linked").symlink_to("../elsewhere")
    (here / "elsewhere/circle").symlink_to("../corpus")
    inputs = ("--prepare-input", "corpus", "--prepare-input", "loose/*.txt")
    project = Project(here, "mk.py --config=cfg.yaml", *inputs, folder="corpus/out", work="import helper")

    def rewrite(path, text):
        before = path.stat()
        path.write_text(text)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def swap(one, other):
        one.rename(here / "aside")
        other.rename(one)
        (here / "aside").rename(other)

    changes = [
        lambda one, _: rewrite(one, f"# {chance.random():.9f}"),
        lambda one, _: one.rename(one.with_stem(one.stem + "x")),
        lambda one, _: one.with_stem(str(chance.random())).write_text(f"# {chance.random():.9f}"),
        lambda one, _: one.unlink(),
        swap,
        *(lambda *_, name=name: project.edit(name) for name in ("mk.py", "helper.py", "cfg.yaml")),
    ]
    harmless = [
        lambda one, _: os.utime(one, (1, chance.randrange(10**9))),
        lambda one, _: one.write_text(one.read_text()),
        lambda *_: here.write(chance.choice(["loose/notes.md", "train.py", "corpus/out/mine"]), str(chance.random())),
        lambda *_: None,
    ]
    assert project.redone()
    for step in chance.sample(2 * (changes + harmless), 24):
        files = sorted(path for place in places for path in (here / place).glob("*.txt"))
        step(*chance.sample(files, 2))
        assert project.redone() == (step in changes), (changes + harmless).index(step)


def test_a_markers_keys_keep_their_stored_spelling(here):
    assert Project(here).redone("--env", "SPLIT=a")
    marker = json.loads((here / "c/.launch/done.json").read_text())
    assert set(marker["parts"]) == {"its command", "the variable SPLIT", "mk.py"}
