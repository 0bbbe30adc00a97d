"""`launch rerun` and `launch diff`, and the copies of code that they use."""

import json
import os
import shutil

import pytest
from harness import LAUNCH, ROOT

SHOWS = """
    import model
    RANK or print(json.dumps([model.X, os.getcwd(), os.environ["WORLD_SIZE"], os.environ.get("LR"), *sys.argv[1:]]))
"""


def test_a_rerun_has_the_runs_code_options_and_arguments_in_its_folder(here):
    here.write("model.py", "X = 'old'")
    here.write("vars", "LR=0.1")
    here.write("conf/a.yaml", "")
    here.script(SHOWS + "    [open(word) for word in sys.argv if word.endswith('.yaml')]")
    here.launch("--name", "good", "--nproc-per-node", 2, "--env-file", "vars", "train.py", "--steps", "a b")
    here.write("model.py", "X = 'newer'")
    here.write("vars", "LR=0.5")
    here.write("conf/new.yaml", "")
    (here / "train.py").unlink()
    folder = str(here.path)
    job = here.spawn("sh", "-c", f"cd conf && {LAUNCH} rerun good --name again --report r.json").ends()
    assert job.said() == {0: ["old", folder, "2", "0.1", "--steps", "a b"]}
    assert "model.py, train.py (removed)" in job.err
    assert (here / "conf/r.json").exists()
    job = here.command("rerun", "again", "--nproc-per-node", 1, "--env", "LR=3", "--", "--config", "conf/new.yaml")
    assert job.said() == {0: ["old", folder, "1", "3", "--steps", "a b", "--config", "conf/new.yaml"]}
    here.script(SHOWS)
    assert here.command("rerun", "good", "--no-freeze").said()[0][0] == "newer"
    for words, advice in (
        ([], "Usage"), (["good", "x"], "go after --"), (["good", "--time", "1h"], "launch sbatch"), (["nil"], "no run"),
    ):  # fmt: skip
        assert advice in here.command("rerun", *words, status=2).err


def test_a_dialect_reruns_as_one(here):
    here.write("model.py", "X = 'old'")
    here.script(SHOWS + "    assert os.environ['ROLE_NAME'] == 'mine'")
    here.launch("torchrun", "--nproc_per_node=2", "--role=mine", "--local-ranks-filter=0", "--name=t", "train.py")
    here.write("model.py", "X = 'new'")
    assert here.command("rerun", "t").said() == {0: ["old", str(here.path), "2", None]}


def test_the_python_that_a_program_starts_is_served_and_its_shell_script_is_named(here):
    here.write("model.py", "X = 'old'")
    here.write("run.sh", "python train.py")
    here.script(SHOWS)
    here.launch("--name", "a", "--no-python", "--prepare", "sh -c 'python -c \"import model\"'", "sh", "run.sh")
    for name in ("model.py", "train.py"):
        here.write(name, "raise SystemExit('edited')")
    here.write("run.sh", "python -u train.py live")
    job = here.command("rerun", "a")
    assert job.said() == {0: ["old", str(here.path), "1", None, "live"]}
    assert "run.sh changed since the command was typed, and a shell" in job.err


def test_a_secret_is_asked_for_again_and_a_function_is_refused(here):
    here.script("print(json.dumps([os.environ['PROJECT'], os.environ['HF_TOKEN'], *sys.argv[1:]]))")
    env = "--env", "PROJECT=SECRET-1", "--env", "HF_TOKEN=SECRET-2"
    here.launch("--name", "s", *env, "--notify", "true", "train.py", "--hub_token", "SECRET-3", "last")
    kept = (path for path in (here / ".state").rglob("*.json"))
    assert "SECRET" not in "".join(path.read_text() for path in kept)
    refusal = here.command("rerun", "s", env={"PROJECT": "another", "HF_TOKEN": "renewed"}, status=2).err
    assert "Add --env PROJECT=VALUE." in refusal
    exported = {"PROJECT": "SECRET-1", "HF_TOKEN": "renewed"}
    assert "-- --hub_token VALUE" in here.command("rerun", "s", env=exported, status=2).err
    job = here.command("rerun", "s", "--", "--hub_token=SECRET-4", "more", env=exported)
    assert job.said() == {0: ["SECRET-1", "renewed", "--hub_token", "SECRET-4", "last", "more"]}
    assert "its --notify may hold a secret" in job.err
    here.python("import launcher; launcher.run(print, name='f')")
    assert "it ran a function" in here.command("rerun", "f", status=2).err


@pytest.mark.thorough
def test_diff_answers_why_it_worked_yesterday(here):
    here.write("site/tool-1.0.dist-info/METADATA", "")
    here.write("conf/a.yaml", "lr: 0.001\napi_key: SECRET-one\n")
    here.write("old.py", "")
    here.script("open('config.json', 'w').write(str(time.time()))\nsys.exit(len(sys.argv) - 1)")
    env = {"PYTHONPATH": "site", "GONE": "SECRET", "NCCL_DEBUG": "WARN"}
    here.launch("--name", "good", "--env", "A=SECRET-1", "train.py", env=env)
    (here / "site/tool-1.0.dist-info").rename(here / "site/tool-2.0.dist-info")
    (here / "old.py").rename(here / "new.py")
    here.write("conf/a.yaml", "lr: 0.5\napi_key: SECRET-two\n")
    env = {"PYTHONPATH": "site", "NCCL_DEBUG": "INFO"}
    here.launch("--name", "bad", "--env", "A=SECRET-2", "--nproc-per-node", 2, "train.py", "x", env=env, status=1)
    found = json.loads(here.command("diff", "good", "bad", "--json").out)
    assert [(each["path"], each["change"]) for each in found["code"]] == [
        ("conf/a.yaml", "changed"), ("new.py", "added"), ("old.py", "removed"),
    ]  # fmt: skip
    assert found["arguments"] == [["train.py"], ["train.py", "x"]]
    assert found["options"]["--nproc-per-node"] == [None, "2"]
    assert found["packages"] == {"tool": ["1.0", "2.0"]}
    assert found["variables"] == {"A": "changed", "GONE": "removed", "NCCL_DEBUG": "changed"}
    assert [each.partition(" ")[2] for each in found["hosts"]] == ["(world size 1)", "(world size 2)"]
    assert found["unknown"] == []
    text = here.command("diff", "good", "bad").out
    assert all(line in text for line in ("-lr: 0.001\n", "+lr: 0.5\n", "tool: 1.0 -> 2.0\n", "exited with status 1"))
    assert "SECRET" not in text + json.dumps(found)
    assert (
        "the same: arguments, options, packages, variables, hosts, findings, code"
        in here.command("diff", "bad", "bad").out
    )


@pytest.mark.thorough
def test_copies_share_their_files_are_private_and_go_with_the_logs(here):
    for number in range(50):
        here.write(f"package/m{number}.py", f"X = '{os.urandom(4000).hex()}'")
    here.script("")
    for name in "abc":
        here.write("package/m0.py", f"X = '{name}'")
        here.launch("--name", name, "train.py")
    files = list(here.path.glob(".state/launch/runs/*/code/*"))
    assert {path.stat().st_mode & 0o077 for path in files} == {0}
    assert 200_000 < sum({path.stat().st_ino: path.stat().st_size for path in files}.values()) < 300_000
    here.python("from launcher.archive import pruning; pruning.LOGS_KEPT = 0; pruning.prune()")
    assert len(list(here.path.glob(".state/launch/runs/*/code"))) == 1
    assert "add --no-freeze" in here.command("rerun", "a", status=2).err
    assert "unknown code: there is no copy" in here.command("diff", "a", "c").out
    here.script("sys.exit(3)")
    shutil.rmtree(here / "package")
    here.command("rerun", "c")
    for path in here.path.glob(".state/launch/runs/*/code/*.list"):
        path.write_bytes(b"damaged")
    assert "cannot be read" in here.command("rerun", "c", status=2).err


def test_a_run_of_an_earlier_release_says_what_it_lacks(here):
    record = next((ROOT / "tests/released").glob("*/**/record.json"))
    shutil.copytree(record.parent, here / ".state/launch/runs" / record.parent.name)
    here.launch("--name", "now", here.script(""))
    assert "were not kept" in here.command("rerun", record.parent.name, status=2).err
    found = json.loads(here.command("diff", record.parent.name, "now", "--json").out)
    assert [found[part] for part in ("code", "options", "packages")] == [None] * 3
    assert all(record.parent.name in text for text in found["unknown"])
    assert "train.py" in here.command("diff", record.parent.name, "now").out


@pytest.mark.torch
def test_the_workers_of_a_real_dataloader_run_the_frozen_code(here):
    here.write("rows.py", "class Rows(list):\n    def __getitem__(self, index): return 1\n")
    here.script("""
        import rows
        if __name__ == "__main__" and sys.argv[1:]:
            from torch.utils.data import DataLoader
            loaders = (DataLoader(rows.Rows([0]), num_workers=1, multiprocessing_context=way) for way in sys.argv[1:])
            print(json.dumps([int(batch) for loader in loaders for batch in loader]))
    """)
    here.launch("--name", "a", "train.py")
    here.write("rows.py", "raise SystemExit('edited')")
    here.write("train.py", "raise SystemExit('edited')")
    assert here.command("rerun", "a", "--", "fork", "spawn").said() == {0: [1, 1]}


@pytest.mark.torch  # Hydra is installed with the other frameworks
def test_hydra_composes_the_frozen_settings_and_writes_where_it_always_did(here):
    here.write("conf/config.yaml", "defaults: [{data: small}, {optional extra: local}, _self_]\nlr: 0.001")
    here.write("conf/data/small.yaml", "rows: 1")
    here.write("conf/extra/other.yaml", "")
    here.script("""
        import hydra
        @hydra.main(config_path="conf", config_name="config", version_base=None)
        def main(cfg): print(json.dumps([cfg.lr, cfg.data.rows, "extra" in cfg])); touch("model.pt")
        main()
    """)
    here.launch("--name", "a", "train.py", "hydra.job.chdir=true")
    here.write("conf/config.yaml", "lr: 0.5")
    here.write("conf/extra/local.yaml", "x: 1")
    shutil.rmtree(here / "conf/data")
    assert here.command("rerun", "a", "--", "hydra.run.dir=outputs/again").said() == {0: [0.001, 1, False]}
    assert (here / "outputs/again/model.pt").exists()


@pytest.mark.thorough
def test_preprocessing_is_of_the_code_that_ran_and_not_of_that_on_the_disk(here):
    here.write("cfg.yaml", "old")
    here.script("import glob; glob.glob('*.txt'); open('c/data', 'w').write('old ' + open('cfg.yaml').read())", "mk.py")
    words = "--prepare", "mk.py --config cfg.yaml", "--prepare-dir", "c", here.script("print(open('c/data').read())")
    here.launch("--name", "first", *words)
    here.write("cfg.yaml", "new")
    here.script("open('c/data', 'w').write('new ' + open('cfg.yaml').read())", "mk.py")
    assert "was skipped" in here.command("rerun", "first").err
    assert here.launch(*words).out.endswith("] new new\n")

    (here / "mk.py").rename(here / "aside")
    assert here.command("rerun", "first").out.endswith("] old old\n")
    assert "was skipped" in here.command("rerun", "first").err
    (here / "aside").rename(here / "mk.py")
    assert here.launch(*words).out.endswith("] new new\n")


def test_a_rerun_says_which_variables_differ_and_leaves_the_name_to_the_original(here):
    here.launch("--name", "good", here.script(SHOWS), here.write("model.py", "X = 1"), env={"LR": "1", "SEED": "1"})
    job = here.command("rerun", "good", "--", "more", env={"SEED": "2"})
    assert "your shell's variables differ from the run's: LR (not set now), SEED. " in job.err
    job = here.command("rerun", "good", env={"LR": "1", "SEED": "1"})
    assert job.said()[0][3:] == ["1", "model.py"]
    assert "warning" not in job.err
    assert "go after --" in here.command("rerun", "good", "--vocabulary", 2, status=2).err


def test_settings_that_a_script_saves_back_are_held_back_all_the_same_and_no_edit_is_lost(here):
    here.script("""
        import gen
        print(json.dumps([text := open("config.yaml").read(), gen.N]))
        open("config.yaml", "w").write(text)
    """)
    here.write("gen.py", "N = 0")
    for rate in "12":
        here.write("config.yaml", rate)
        here.launch("--name", f"rate{rate}", "train.py")
    here.launch(here.script("open('gen.py', 'w').write('N = 11')", "generate.py"))
    here.write("config.yaml", "my edit")
    job = here.command("rerun", "rate1")
    assert job.said() == {0: ["1", 11]}
    assert "gen.py was written by a job since the command was typed" in job.err
    [saved] = here.path.glob("config.yaml.edited-*")
    assert (saved.read_text(), f"Your edit is in {saved.name}" in job.err) == ("my edit", True)
    here.write("gen.py", "N = 222")
    assert here.command("rerun", "rate2").said() == {0: ["2", 0]}
