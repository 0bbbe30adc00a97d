"""`launcher.submit()` and `launcher.runs()`."""

import datetime
import re
import shlex
from typing import get_type_hints

import pytest
from harness import wait_until
from requeueing import release
from samples import IDLE

import launcher
from launcher.cli import flags
from launcher.config.job import OPTIONS, build
from launcher.options import SubmitOptions
from launcher.schedulers.slurm.request import BATCH_OPTIONS


def test_a_sweep_is_a_loop(slurm):
    lab = slurm()
    lab.script("print('lr', sys.argv[1], os.environ['KEY'], os.environ['WORLD_SIZE']); sys.exit(sys.argv[1] == '9')")
    lab.script("wait_for('never')", "long.py")
    lab.python("""
        import launcher
        options = dict(nodes=2, gpus_per_node=1, mem="200M", time=10, env={"KEY": "a 'b'"})
        good, bad = [launcher.submit("train.py", [lr], name=f"lr{lr}", **options) for lr in (0.5, 9)]
        held = launcher.submit("long.py", hold=True)
        assert (held.state, held.report, held.log, held.wait(0.1), held.job_id) == ("queued", None, "", None, "3")
        assert good.wait().ok and good.state == "succeeded" and good.report.name == "lr0.5"
        assert good.log.count("] lr 0.5 a 'b' 2") == 2, good.log
        try: bad.wait()
        except launcher.JobFailed as error: assert error.verdict.kind == "exit-code"
        else: raise AssertionError
        held.stop()
        assert (held.state, held.wait().verdict.kind) == ("unfinished", "unfinished")
        assert sorted(run.state for run in launcher.runs()) == ["failed", "succeeded", "unfinished"]
        assert [run.run_id for run in launcher.runs("lr9")] == [bad.run_id]
        tasks = launcher.submit("train.py", [9], array=range(2), check=False, mem="200M", env={"KEY": "x"})
        assert tasks.wait().exit_code == 1 and tasks.log.count("] lr 9") == 2 and len(launcher.runs(tasks.job_id)) == 2
        assert tasks.report.verdict.summary.startswith("in task 4_") and "task 4_1 is run" in tasks.log
    """)


def test_a_handle_follows_its_job_through_a_requeue(slurm):
    lab = slurm()
    lab.script("'SLURM_RESTART_COUNT' in os.environ and sys.exit(); signal.signal(10, lambda *_: sys.exit())\n" + IDLE)
    text = (
        "import launcher; job = launcher.submit('train.py', requeue=True); print(job.wait().ok, len(launcher.runs()))"
    )
    waiting = lab.spawn("python", "-c", text)
    wait_until(lambda: (lab / "slurm-1.out").exists() and "] up" in (lab / "slurm-1.out").read_text())
    lab.sh("head", "scancel --batch --signal=USR1 1")
    wait_until(lambda: lab.sh("head", "squeue --noheader --format %T").strip() == "PENDING")
    release(lab)
    assert waiting.ends().out == "True 1\n"


def test_runs_needs_no_scheduler(here):
    job = here.start("--name", "live", here.script(IDLE)).sees("] up")
    here.python("""
        import launcher
        [run] = launcher.runs()
        assert (run.name, run.state, run.report, run.job_id) == ("live", "running", None, None)
        assert launcher.runs("other") == []
        run.stop()
        assert run.wait().verdict.kind == "interrupted" and "] up" in run.log
    """)
    job.ends(143)


def test_each_value_reaches_the_batch_job_as_it_was_meant(capsys):
    options = {
        "nnodes": (1, 3), "prepare": ["make.py", "a b", "&&"], "show_ranks": [0, 5], "grace": 100.0, "tty": False,
        "hang_timeout": datetime.timedelta(days=20), "fail_on": re.compile("nan", re.I), "preload": "a,b",
        "requeue_signal": "TERM", "min_shm": "1G", "quiet": True, "dedup": False, "prepare_input": ["x,y", "z"],
    }  # fmt: skip
    assert launcher.submit("t.py", [1], dry_run=True, time=datetime.timedelta(hours=2), **options).wait().ok
    script = capsys.readouterr().out
    assert "#SBATCH --time=2:00:00" in script
    line = flags.read(shlex.split(script.partition("--no-config")[2].replace("\\\n", "")), OPTIONS)
    direct, queued = build("t.py", [1], options), build(line.script, line.args, line.options[0])
    for name in ("args", *OPTIONS):
        assert getattr(queued, name) == getattr(direct, name), name


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (print, {}, "not a function"),
        ("t.py", {"gpu_per_node": 8}, "Did you mean gpus_per_node"),
        ("t.py", {"time": "soon"}, "expected a time"),
        ("no-such.py", {}, "Nothing was submitted"),
    ],
)
def test_mistakes(target, options, message):
    with pytest.raises(launcher.LaunchError, match=message):
        launcher.submit(target, **options)


def test_every_option_has_a_type():
    assert get_type_hints(SubmitOptions).keys() == {*OPTIONS, *BATCH_OPTIONS} - {"parsable"}
