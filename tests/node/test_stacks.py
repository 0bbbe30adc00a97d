"""`launch stacks` and the stacks of a hang: looking never hurts."""

import shutil

import pytest
from harness import BIN, wait_until

from launcher.runtime import control_socket
from launcher.views.contact import Contact, led_here

# PyDLL keeps the GIL. The read is cut short by any signal.
HOLDS_THE_GIL = """
    import ctypes
    def load_shard(): return ctypes.PyDLL(None).poll((ctypes.c_int * 2)(fifo, 1), 1, -1)
    os.mkfifo("fifo"); fifo = os.open("fifo", os.O_RDWR)
    print("poll gave", load_shard())
"""


def in_poll(place):
    wait_until((place / "fifo").exists)
    wchan = f"/proc/{place.rank_pid(0)}/wchan"
    wait_until(lambda: "poll" in (place / wchan).read_text(), "the rank to be in poll")


@pytest.fixture
def without_py_spy(here):
    here.env["PATH"] = "/usr/bin:/bin"
    return here


@pytest.mark.thorough
@pytest.mark.parametrize("preload", [(), ("--preload", "decimal")], ids=["fresh", "preloaded"])
def test_threads_that_come_and_go(here, monkeypatch, preload):
    here.script("""
        import threading
        def deep(n): return deep(n - 1) if n else json.loads(json.dumps([1] * 20))
        def work(): sum(1 for _ in (deep(n) for n in range(20))); deep(300)
        print("up")
        while not os.path.exists("go"):
            threads = [threading.Thread(target=work) for _ in range(4)]
            for each in threads: each.start()
            for each in threads: each.join()
    """)
    job = here.start(*preload, "train.py").sees("] up")
    monkeypatch.setenv("LAUNCH_NODE_DIR", here.env["LAUNCH_NODE_DIR"])
    [run] = led_here()
    for _ in range(100):
        [dump] = Contact(run, None).ask(control_socket.Stacks(), 60)
        assert dump["text"].endswith("in <module>"), dump
    (here / "go").touch()
    assert job.ends().report["ok"]


def test_a_native_call_is_not_interrupted(here):
    job = here.start(here.script(HOLDS_THE_GIL.replace("PyDLL", "CDLL")))
    in_poll(here)
    assert "rank 0 is in load_shard at train.py:7" in here.command("stacks").out
    (here / "fifo").write_text("x")
    assert "poll gave 1" in job.ends().out


@pytest.mark.parametrize("py_spy", [False, True])
def test_a_rank_that_holds_the_gil(here, without_py_spy, py_spy):
    if py_spy:
        here.env["PATH"] += f":{BIN}"
        assert shutil.which("py-spy", path=here.env["PATH"])
    job = here.start(here.script(HOLDS_THE_GIL))
    in_poll(here)
    shown = here.command("stacks").out
    expected = ["in load_shard at train.py:7"] if py_spy else ["holds the GIL", "the kernel has it waiting in", "poll"]
    assert all(text in shown for text in expected), shown
    (here / "fifo").write_text("x")
    assert "poll gave 1" in job.ends().out


@pytest.mark.slow
@pytest.mark.parametrize("saves", [False, True])
def test_only_a_rank_that_is_about_to_die_is_signalled_for_its_stack(without_py_spy, saves):
    handler = "    signal.signal(15, lambda *_: None)" * saves
    without_py_spy.script(handler + HOLDS_THE_GIL + "    load_shard()" * (not saves))
    job = without_py_spy.launch("--hang-timeout", 4, "train.py", status=124)
    assert ("holds the GIL" if saves else "is in load_shard") in job.verdict["summary"]


@pytest.mark.slow
def test_a_hang_is_placed_where_the_rank_was_before_the_signal_freed_it(without_py_spy):
    # With so long an interval, the responder gets no turn until the rank has left the function.
    without_py_spy.script("    sys.setswitchinterval(99)" + HOLDS_THE_GIL + "    time.sleep(999)")
    job = without_py_spy.launch("--hang-timeout", 4, "train.py", status=124)
    assert "is in load_shard" in job.verdict["summary"]


def test_a_rank_that_has_become_another_program(without_py_spy):
    without_py_spy.start(without_py_spy.script("os.execlp('sh', 'sh', '-c', 'echo up; sleep 999')")).sees("] up")
    assert "none could be asked for" in without_py_spy.command("stacks").out


def test_our_threads_hold_still_for_the_dump_of_a_crash_without_the_gil(here):
    here.script("""
        import ctypes
        watcher = next(module for name, module in sys.modules.items() if name.endswith("rank.watcher")).Watcher
        def look(_, depth=30): return look(_, depth - 1) if depth else (touch(f"busy-{RANK}"), time.sleep(0.02))[0]
        watcher.pause, watcher.look = lambda _: 0.002, look
        wait_for(f"busy-{RANK}")
        ctypes.CDLL(None).abort()
    """)
    for _ in range(3):
        job = here.launch("train.py", status=134)
        assert ("in look" in job.err, "train.py:" in job.err.rpartition("launch: ")[2]) == (False, True), job
        (here / "busy-0").unlink()


def test_a_dump_that_itself_crashes_does_not_hide_the_first_signal(here):
    here.script(r"""
        import faulthandler
        pipe = next(module for name, module in sys.modules.items() if name.endswith("rank.descriptors")).find("crash")
        first = (b"Fatal Python error: ", b"Aborted\n\nThread 0x1 (most recent call first):\n  File ")
        for piece in (*first, b"Fatal Python error: ", b"Segmentation fault\n\n"): os.write(pipe, piece)
        faulthandler.disable()
        os.kill(os.getpid(), signal.SIGSEGV)
    """)
    assert here.launch("train.py", status=134).verdict["signal"] == "SIGABRT"
