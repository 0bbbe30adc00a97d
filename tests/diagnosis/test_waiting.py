"""Who the others were waiting for: in NCCL's time-outs, in hangs, and behind wrappers."""

import subprocess

import pytest
from harness import ROOT, wait_until

NCCL = """
    import ctypes
    native = ctypes.CDLL(os.environ["WATCHDOG"])
    def step(): native.wait_for_the_gpu(b"in-place-%d" % RANK)
    def read_shard(): touch(f"in-place-{RANK}"); time.sleep(999)
    def train(late=()): native.time_out_at(b"never" if RANK in late else b"overdue", RANK); step()
"""
GLOO = """
    import torch, torch.distributed as dist
    def read_shard(): time.sleep(999)
    dist.init_process_group("gloo")
    tensor = torch.ones(2)
    dist.barrier()
"""


@pytest.fixture(scope="session")
def watchdog(tmp_path_factory):
    library = tmp_path_factory.mktemp("native") / "watchdog.so"
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/watchdog.cc"], check=True)
    return library


@pytest.fixture
def overdue(here, watchdog):
    """Run a script until every rank is in its place, and then let the watchdogs strike."""

    def run(ranks, script):
        job = here.start("--nproc-per-node", ranks, "--env", f"WATCHDOG={watchdog}", here.script(NCCL + script))
        wait_until(lambda: len(list(here.path.glob("in-place-*"))) == ranks, lambda: f"all ranks: {job}")
        (here / "overdue").touch()
        assert job.wait() != 0
        return job.verdict

    return run


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("ranks", "script", "culprits"),
    [
        (4, "read_shard() if RANK == 2 else train()", [2]),
        (4, "read_shard() if RANK == 2 else train(late=[0])", [2]),
        (8, "read_shard() if RANK < 4 else train(late=[6])", [0, 1, 2, 3]),
        (3, "print('dlerror: libx.so: cannot open shared object file: No such file or directory', file=sys.stderr)\n"
            "    read_shard() if RANK == 1 else train()", [1]),
    ],
    ids=["plain", "a-waiter-aborts-late", "a-whole-host", "start-up-noise"],
)  # fmt: skip
def test_the_rank_that_never_arrived(overdue, ranks, script, culprits):
    verdict = overdue(ranks, "    " + script)
    assert (verdict["kind"], verdict["ranks"]) == ("collective-timeout", culprits)
    assert verdict["at"].endswith("in read_shard")
    assert verdict["measured"] == ("likely" not in verdict["summary"]) == (len(culprits) == 1)


def test_deep_stacks_do_not_push_out_the_watchdogs_message(overdue):
    verdict = overdue(2, """
    import threading
    def down(depth, then): then() if depth == 0 else down(depth - 1, then)
    for _ in range(20): threading.Thread(target=down, args=(99, lambda: time.sleep(999)), daemon=True).start()
    read_shard() if RANK else down(99, train)""")  # fmt: skip
    assert (verdict["kind"], verdict["ranks"]) == ("collective-timeout", [1])


def test_a_stuck_watchdog_is_its_own_ranks_and_a_guess(overdue):
    verdict = overdue(3, "    RANK == 1 and native.get_stuck_at(b'overdue', RANK); step()")
    assert (verdict["kind"], verdict["ranks"], verdict["measured"]) == ("collective-timeout", [1], False)
    assert "likely" in verdict["summary"]


def test_a_culprit_that_deadlocks_in_finally(overdue):
    verdict = overdue(2, """
    def destroy_process_group(): step()
    try: int("batch") if RANK else train()
    finally: destroy_process_group()""")  # fmt: skip
    assert (verdict["kind"], verdict["ranks"]) == ("python-exception", [1])
    assert "raised ValueError" in verdict["summary"]


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "culprits"),
    [
        ("read_shard() if RANK == 2 else dist.irecv(tensor, 2).wait() if RANK else dist.barrier()", [2]),
        ("read_shard() if RANK else dist.all_reduce(tensor, async_op=True).wait()", [1, 2]),
    ],
    ids=["point-to-point", "a-majority"],
)
def test_a_hang_under_gloo(here, script, culprits):
    # It prints until it is set up, so that slow imports are no hang.
    here.script("""
    import threading
    ready = threading.Event()
    def chatter():
        while not ready.wait(0.5): print("starting")
    threading.Thread(target=chatter).start()""" + GLOO + f"    ready.set()\n    {script}")  # fmt: skip
    options = ("--nproc-per-node", 3, "--preload", "torch", "--hang-timeout", 6)  # loading torch would silence chatter
    verdict = here.launch(*options, "train.py", status=124).verdict
    assert (verdict["kind"], verdict["ranks"]) == ("hang", culprits)


def test_a_hang_after_a_thread_has_died(here):
    here.script("""
        import threading
        if RANK: threading.Thread(target=int, args=["shard"]).start(); threading.Event().wait()
        time.sleep(999)
    """)
    verdict = here.launch("--nproc-per-node", 2, "--hang-timeout", 3, "train.py", status=124).verdict
    assert (verdict["ranks"], verdict["measured"]) == ([1], False)
    assert "a thread that raised ValueError" in verdict["evidence"][0]


@pytest.mark.torch
@pytest.mark.slow
def test_ranks_behind_a_shell_that_joins_their_streams(here):
    slow_exit = "import atexit; atexit.register(lambda: (dist.destroy_process_group(), wait_for('lost')))"
    here.script(f"""{GLOO}
    if RANK: {slow_exit}; raise ValueError("bad sample")
    try: dist.all_reduce(tensor)
    finally: touch("lost")""")
    verdict = here.launch("--nproc-per-node", 2, "--no-python", "sh", "-c", "python train.py 2>&1", status=1).verdict
    assert (verdict["ranks"], verdict["measured"]) == ([1], False)
    assert verdict["summary"].endswith("raised ValueError: bad sample")
