"""Verdicts on a rank whose worker dies of a signal, and which raises only what it has noticed of that."""

import pytest
from faults import memory_cgroup, oom_counter, start_in_cgroup

WORKS = """
    import concurrent.futures, ctypes, mmap, multiprocessing
    def segfaults(*_): ctypes.string_at(0)
    def is_killed(*_): os.kill(os.getpid(), 9)
    def exits(*_): os._exit(3)
    def idles(*_): time.sleep(999)
    def fills_memory(*_): [b"x" * 2**20 for _ in range(9999)]
    def reads_a_truncated_file(*_):
        with open("data", "w+b") as file:
            file.truncate(1 << 20); view = mmap.mmap(file.fileno(), 0); file.truncate(0); view[-1]
    def in_a_pool(work):
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool: pool.submit(work).result()
    def start(work):
        ours, theirs = context.Pipe()
        worker = context.Process(target=work, args=(theirs,)); worker.start(); theirs.close()
        return worker, ours
    def end(count):
        for _ in range(count): worker, _ = start(idles); worker.terminate(); worker.join()
    def over_a_pipe(work): start(work)[1].recv()
    def through_a_queue(work):
        queue = context.Queue(); start(work)[0].join(); queue.get(timeout=0.01)
"""


def script(here, body, method="fork"):
    return here.script(f"""{WORKS}
    if __name__ == "__main__":
        context = multiprocessing.get_context({method!r})
        {body}""")


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("way", ["in_a_pool", "over_a_pipe", "through_a_queue"])
def test_a_workers_signal_is_named_however_its_rank_notices(here, way, method):
    verdict = here.launch(script(here, f"{way}(segfaults)", method), status=1).verdict
    assert (verdict["kind"], verdict["measured"]) == ("native-crash", True)
    assert "had a child process killed by SIGSEGV" in verdict["summary"]


@pytest.mark.thorough
def test_a_crash_is_not_forgotten_over_the_many_workers_that_are_ended_after_it(here):
    crashes = "worker, ours = start(segfaults); worker.join()"
    verdict = here.launch(script(here, f"{crashes}; end(100); ours.recv()"), status=1).verdict
    assert (verdict["kind"], verdict["measured"]) == ("native-crash", True)


@pytest.mark.parametrize("stage", [("train.py",), ("--prepare", "train.py", "train.py")], ids=["train", "prepare"])
def test_a_pool_workers_sigbus_is_measured(here, stage):
    script(here, "in_a_pool(reads_a_truncated_file)")
    job = here.start(*stage)
    assert job.wait() != 0
    assert (job.verdict["kind"], "/data on" in " ".join(job.verdict["evidence"])) == ("sigbus-mapped-file", True), job


@pytest.mark.thorough
@pytest.mark.cluster
@pytest.mark.parametrize("way", ["in_a_pool", "over_a_pipe"])
def test_a_worker_that_the_oom_killer_takes(here, way):
    script(here, f"{way}(fills_memory)")
    with memory_cgroup(256 << 20) as procs:
        job = start_in_cgroup(here, procs, "train.py")
        assert job.wait() == 1
    assert (job.verdict["kind"], job.verdict["measured"]) == ("host-oom", True), job


@pytest.mark.torch
@pytest.mark.slow
def test_a_worker_of_datasets_map(here):
    maps = "datasets.Dataset.from_dict({'a': [1, 2]}).map(lambda row: row['a'] == 2 and segfaults() or row, num_proc=2)"
    verdict = here.launch(script(here, f"import datasets; {maps}"), status=1).verdict
    assert (verdict["kind"], verdict["measured"]) == ("native-crash", True)


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_dataloader_worker_that_is_killed(here, method):
    loader = "torch.utils.data.DataLoader([1], num_workers=1, collate_fn=is_killed, multiprocessing_context=context)"
    with oom_counter(exclusive=False):
        verdict = here.launch(script(here, f"import torch; list({loader})", method), status=1).verdict
    assert (verdict["kind"], "had a child process killed by SIGKILL" in verdict["summary"]) == ("killed", True)


def test_a_worker_that_dies_while_it_hands_over_a_batch(here):
    here.script("""
        import multiprocessing
        ours, theirs = multiprocessing.Pipe(); theirs.close()
        try: ours.recv()
        except EOFError: raise RuntimeError("DataLoader worker (pid 7) is killed by signal: Segmentation fault. ")
    """)
    assert here.launch("train.py", status=1).verdict["kind"] == "native-crash"


def test_a_handler_of_sigchld_does_not_cut_the_report_short_and_still_runs(here):
    # A DataLoader's handler raises. Here its signal comes just as the exception is being described.
    here.script("""
        def on_sigchld(*_): touch("handled"); raise RuntimeError("a worker has died")
        signal.signal(signal.SIGCHLD, on_sigchld)
        class Late(Exception):
            def __str__(self):
                if not os.path.exists("handled"): signal.raise_signal(signal.SIGCHLD)
                return "the first error"
        raise Late
    """)
    verdict = here.launch("train.py", status=1).verdict
    assert (verdict["traceback"].strip().endswith("Late: the first error"), verdict["measured"]) == (True, True)
    assert (here / "handled").exists()


@pytest.mark.parametrize(
    ("body", "raised"),
    [
        ("over_a_pipe(exits)", "EOFError"),
        ("worker, ours = start(idles); worker.kill(); ours.recv()", "EOFError"),
        ("worker, ours = start(idles); worker.kill(); worker.join(); ours.recv()", "EOFError"),
        ("worker, ours = start(idles); worker.terminate(); ours.recv()", "EOFError"),
        ("start(is_killed)[0].join(); raise EOFError('of its own')", "EOFError"),
        ("start(is_killed)[0].join(); context.Pool(1).apply(int, 'x')", "ValueError"),
    ],
    ids=["exit-status", "kill", "kill-and-join", "terminate", "own-error", "another-workers-error"],
)
def test_a_worker_is_not_blamed_for_what_no_crash_has_caused(here, body, raised):
    verdict = here.launch(script(here, body), status=1).verdict
    assert (verdict["kind"], f"raised {raised}" in verdict["summary"]) == ("python-exception", True), verdict
