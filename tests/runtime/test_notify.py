"""`--notify`."""

import json
import signal

from harness import wait_until

KEEP = 'cat >>reports; echo "$LAUNCH_EVENT $HOOK $LAUNCH_MESSAGE" >>messages'


def test_a_failure_a_stall_and_the_end(here):
    here.script("""
        if not ATTEMPT: raise ValueError("$(touch injected)")
        print("step"); wait_for("go")
    """)
    watching = ("--progress", "step", "--stall-warning", 0.5)
    job = here.start("--notify", KEEP, "--env", "HOOK=url", "--max-restarts", 1, *watching, "train.py")
    wait_until(lambda: (here / "messages").exists() and "stall url" in (here / "messages").read_text(), job.__str__)
    (here / "go").touch()
    job.ends()
    failure, stall, *_, end = map(json.loads, (here / "reports").read_text().splitlines())
    assert (failure["event"], failure["verdict"]["kind"], failure["ended"]) == ("failure", "python-exception", None)
    assert (stall["event"], stall["ok"], stall["history"]) == ("stall", None, [failure["verdict"]])
    assert end == {**job.report, "event": "end", "message": "the job succeeded, but launch found stall"}
    assert "$(touch injected)" in (here / "messages").read_text()
    assert not (here / "injected").exists()


def test_its_failure_is_a_warning_and_it_leaves_nothing(here):
    job = here.launch("--notify", "sleep 999 & echo no route >&2; exit 7", here.script(""))
    assert "warning: --notify ended with status 7: no route" in job.err
    here.assert_clean(timeout=10)


def test_ctrl_c_gives_up_on_one_that_hangs(here):
    job = here.start("--notify", "touch begun; sleep 999", here.script("sys.exit(3)"))
    wait_until((here / "begun").exists)
    job.signal(signal.SIGINT)
    assert "was killed" not in job.ends(3).err
    here.assert_clean(timeout=10)


def test_ctrl_c_while_one_is_being_started_leaves_nothing_running(here):
    here.write("fails.py", "raise SystemExit(3)")
    here.python("""
        import runpy, subprocess
        class SlowToReturn(subprocess.Popen):
            def __init__(self, argv, **options):
                super().__init__(argv, **options)
                if "LAUNCH_NOTIFY" in argv[-1]: os.kill(os.getpid(), signal.SIGINT); time.sleep(1)
        subprocess.Popen, sys.argv[1:] = SlowToReturn, ["--notify", "sleep 999", "fails.py"]
        runpy.run_module("launcher", run_name="__main__")
    """, status=3)  # fmt: skip
    here.assert_clean(timeout=10)
