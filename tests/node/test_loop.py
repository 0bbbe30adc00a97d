"""Nothing that runs on the event loop can keep the rest from running."""

import contextlib

from launcher.node.wire.loop import Loop


def test_a_timer_that_sets_itself_again_at_once_starves_nothing():
    rounds, answers = [], []

    def again():
        rounds.append(None)
        if len(rounds) < 100_000 and not answers:
            loop.later(0, again)

    with contextlib.closing(Loop()) as loop:
        loop.later(0, again)
        loop.later(0, lambda: loop.post(lambda: answers.append(len(rounds))))
        loop.run_until(lambda: answers)
    assert answers == [1]


def test_a_rank_whose_error_file_is_slow_to_read_gets_its_verdict_and_a_restart(here):
    """Rank 0 exits as Hydra makes it, during the stop. A FIFO stands in for a machine that is busy."""
    here.script("""
        import atexit
        if ATTEMPT: sys.exit(print("resumed"))
        if RANK: wait_for("ready"); os._exit(1)
        os.mkfifo(os.environ["TORCHELASTIC_ERROR_FILE"])
        atexit.register(lambda: (touch("ready"), time.sleep(2)))
        try: raise RuntimeError("Connection closed by peer [127.0.0.1]:3987")
        except RuntimeError: sys.exit(1)
    """)
    job = here.launch("--nproc-per-node", 2, "--max-restarts", 1, "train.py")
    assert job.out.count("resumed") == 2
    assert job.report["history"][0]["ranks"] == [1]
    assert "did not confirm" not in job.err
