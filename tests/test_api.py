"""`launcher.run()` and `launcher.start()`, each in a program of its own, with no `__main__` guard."""

import json
import signal
import sys
from pathlib import Path

import pytest
from harness import EXAMPLES
from samples import IDLE


def output(place, text, **options):
    return json.loads(place.python("\n        import launcher" + text, **options).out.splitlines()[-1])


def test_scripts(here):
    here.script("print(*sys.argv[1:]); sys.exit(RANK * int(sys.argv[1]))")
    found = output(here, """
        good = launcher.run("train.py", [0], nproc_per_node=2)
        quiet = launcher.run("train.py", [3], nproc_per_node=2, check=False)
        try: launcher.run("train.py", [4], nproc_per_node=2)
        except launcher.LaunchError as error:
            failed = [type(error).__name__, error.verdict.rank, error.result.exit_code]
        try: launcher.run("train.py", nproc_per_nod=2)
        except launcher.LaunchError as error: typo = str(error)
        print(json.dumps([good.ok, [rank.role for rank in good.ranks], quiet.exit_code, failed, typo]))
    """)  # fmt: skip
    assert found == [
        True,
        ["ok", "ok"],
        3,
        ["JobFailed", 1, 4],
        "there is no option nproc_per_nod. Did you mean nproc_per_node?",
    ]


@pytest.mark.parametrize("options", ["", ", preload='decimal', transport='fabric'"])
def test_closures_modules_and_large_values_on_a_python_without_the_launcher(hosts, options):
    lab = hosts(2)
    lab.write("helper.py", "def double(x): return 2 * x")
    lab.spawn(sys.executable, "-m", "venv", "--without-pip", "bare").ends()
    found = output(lab, f"""
        import helper
        def make(offset):
            def work(blob):
                rank = int(os.environ["RANK"])
                return helper.double(rank) + offset + len(open("cache/word").read()), blob * 10 if rank == 3 else b""
            return work
        def prepare(): open("cache/word", "a").write("x")
        where = dict(hosts=["node1:2", "node2:2"], python="bare/bin/python", prepare=prepare,
                     prepare_dir="cache"{options})
        launcher.run(print, **where)
        print(json.dumps([(a, len(b)) for a, b in launcher.run(make(10), [bytes(10_000_000)], **where).values]))
    """)  # fmt: skip
    assert found == [[11, 0], [13, 0], [15, 0], [17, 100_000_000]]
    lab.assert_clean()


@pytest.mark.torch
def test_tensors_and_the_example(here):
    assert here.spawn(sys.executable, EXAMPLES / "function.py").ends().out == "[3.0, 3.0, 3.0, 3.0]\n"
    assert output(here, """
        def work():
            import torch
            return torch.arange(3) * 2
        print(launcher.run(work).values[0].tolist())
    """) == [0, 2, 4]  # fmt: skip


def test_exceptions_arrive(here):
    found = output(here, """
        import threading
        class Mine(Exception): pass
        class Picky(Exception):
            def __init__(self, a, b): super().__init__(a)
        def raises(make):
            def inner():
                if os.environ.get("RANK") != "0": raise make()
            return inner
        def cause(function, **options):
            try: launcher.run(function, nproc_per_node=2, **options)
            except launcher.LaunchError as error: return error.__cause__ or error
        mine = cause(raises(lambda: Mine(7)))
        texts = [cause(raises(lambda: Mine(threading.Lock()))), cause(raises(lambda: Picky(1, 2)))]
        lock = threading.Lock()
        print(json.dumps([
            type(mine) is Mine, mine.args, "in inner" in str(mine.__cause__),
            [(type(text).__name__, "in inner" in str(text)) for text in texts],
            "return value cannot be pickled" in str(cause(lambda: threading.Lock())),
            "pickle" in str(cause(lambda: lock)), repr(cause(print, prepare=raises(lambda: KeyError(1)))),
        ]))
    """)  # fmt: skip
    assert found == [True, [7], True, [["RemoteError", True]] * 2, True, True, "KeyError(1)"]


def test_another_python_version_is_a_clear_error(here):
    here.write(
        "other", f"#!/bin/sh\n{sys.executable} \"$@\" | sed 's/version python.*/version python 3.9.1/'", executable=True
    )
    summary = output(
        here, "\n        print(json.dumps(launcher.run(print, python='./other', check=False).verdict.summary))"
    )
    assert "it has Python 3.9.1, and a function from Python 3." in summary


def test_the_handle_and_its_events(here):
    here.script(IDLE)
    found = output(here, """
        import queue
        events = queue.Queue()
        with launcher.start("train.py", nproc_per_node=2, on_event=events.put) as job:
            seen = [events.get()]
            while sum(isinstance(event, launcher.events.Output) for event in seen) < 2: seen.append(events.get())
            stacks = job.stacks()
            late = job.wait(timeout=0.01) is None and not job.done
        seen += events.queue
        print(json.dumps([
            [event.stage for event in seen if isinstance(event, launcher.events.StageStarted)],
            [type(event).__name__ for event in seen[-5:]], {r: "train.py" in s for r, s in stacks.items()}, late,
            job.wait().verdict.kind, seen[-1].result.run_id == job.run_id,
        ]))
    """)  # fmt: skip
    last = ["Output", "Notice", "RankExited", "RankExited", "Finished"]
    assert found == [["connect", "check", "train"], last, {"0": True, "1": True}, True, "interrupted", True]
    here.assert_clean()


def test_it_is_a_good_guest(here):
    assert output(here, """
        import concurrent.futures, contextlib, io, threading
        def state():
            handlers = [repr(signal.getsignal(number)) for number in range(1, 32)]
            return handlers, dict(os.environ), os.getcwd(), os.listdir("/proc/self/fd"), signal.set_wakeup_fd(-1)
        child = subprocess.Popen(["sh", "-c", "exit 7"])
        before = state()
        def job(n): return launcher.run(lambda: print("said") or n, nproc_per_node=2, on_event=lambda _: 1 / 0).values
        with contextlib.redirect_stdout(io.StringIO()) as text, concurrent.futures.ThreadPoolExecutor(3) as pool:
            values = list(pool.map(job, range(3)))
        with contextlib.suppress(launcher.LaunchError): launcher.run(print, [threading.Lock()])
        print(json.dumps([values, state() == before, child.wait(), text.getvalue().count("said")]))
    """) == [[[0, 0], [1, 1], [2, 2]], True, 7, 6]  # fmt: skip


def test_keyboard_interrupt_stops_the_job_and_so_does_the_programs_end(here):
    here.script(IDLE)
    here.script(
        "import launcher\ntry: launcher.run('train.py')\nexcept KeyboardInterrupt: print('mine'); wait_for('end')",
        "main.py",
    )
    program = here.spawn(sys.executable, "-u", "main.py").sees("] up")
    program.signal(signal.SIGINT)
    assert list(program.sees("mine") and here.processes()) == [program.pid]
    (here / "end").touch()
    program.ends()
    here.python(
        "import launcher; launcher.start('train.py', on_event=lambda e: 'up' in e and touch('up')); wait_for('up')"
    )
    here.assert_clean()


@pytest.mark.slow
def test_in_a_jupyter_kernel(hosts):
    lab = hosts(2)
    found = lab.python("""
        from jupyter_client.manager import start_new_kernel
        manager, client = start_new_kernel(startup_timeout=120)
        def cell(code):
            said = []
            reply = client.execute_interactive(code, timeout=120, output_hook=said.append)
            return reply["content"].get("ename"), "".join(m["content"].get("text", "") for m in said)
        cell("import launcher, os\\nscale = 3\\ndef work(): print('hello'); return scale * int(os.environ['RANK'])")
        print(json.dumps([cell("print(launcher.run(work, hosts='node[1-2]').values)"),
                          cell("launcher.run(lambda: 1 / 0)")]))
        manager.shutdown_kernel(now=True)
    """, env={"HOME": str(lab.path), "JUPYTER_PATH": str(Path(sys.prefix) / "share/jupyter")})  # fmt: skip
    (error, text), (failure, _) = json.loads(found.out)
    assert (error, failure) == (None, "JobFailed")
    assert "[node2:1] hello" in text
    assert "[0, 3]" in text


def test_a_function_can_pickle_the_callers_classes_and_keeps_its_file_name(here):
    found = output(here, """
        import pickle
        class Config: lr = 3
        class Net: pass
        def work(config): return pickle.loads(pickle.dumps([config, Net()]))[0].lr
        def fails(): 1 / 0
        try: launcher.run(work, {"lr": 1})
        except launcher.LaunchError as error: refusal = str(error)
        print(json.dumps([launcher.run(work, [Config()]).values, launcher.run(fails, check=False).verdict.at, refusal]))
    """)  # fmt: skip
    assert (found[0], found[1].partition(".py")[2], found[2][:19]) == ([3], ":11 in fails", "args must be a list")


def test_a_prepare_function_is_redone_only_when_it_or_its_data_changes(here):
    program = """
        import launcher
        SPLITS = {"names": {"train", "val", "test", os.environ["MORE"]}}
        def prepare(): open("runs", "a").write(str(len(SPLITS)))
        launcher.run(print, prepare=prepare, prepare_dir="cache")
    """
    for seed, (more, runs) in enumerate((("a", "1"), ("a", "1"), ("b", "11"))):
        here.python(program, env={"MORE": more, "PYTHONHASHSEED": str(seed + 1)})
        assert (here / "runs").read_text() == runs


def test_on_event_may_stop_its_own_job(here):
    here.script("print('up'); wait_for('never')")
    main = """
        import launcher, queue
        handle = queue.Queue()
        def on_event(event): getattr(event, "line", "") == "up" and handle.get().stop()
        job = launcher.start("train.py", on_event=on_event)
        handle.put(job)
        print(job.wait().verdict.kind)
    """
    assert here.python(main).out.endswith("interrupted\n")
