"""Each script gives the same output, status and files under launch as under python, or under torchrun.

docs/reference/differences.md lists the differences that are meant.
"""

import os
import re
import shutil
import signal
import sys
from typing import NamedTuple

import pytest
from harness import BIN, wait_until


class Case(NamedTuple):
    """`signal` is sent once every rank has touched `up<RANK>`. `module` is the text of `early.py`."""

    script: str
    signal: int = 0
    module: str = ""


OWN_FILES = """
    files = [open(f"out{n}", "w") for n in range(COUNT)]
    for file in files: file.write("data"); file.flush()
"""
OPEN_NUMBERS = "[int(n) for n in os.listdir('/proc/self/fd') if int(n) > 2 and os.path.exists('/proc/self/fd/' + n)]"
CRASH = "    import ctypes; ctypes.string_at(0)"
WAYS_TO_CLOSE = {
    "low": "    os.closerange(3, 256)" + OWN_FILES.replace("COUNT", "24"),
    "all": "    os.closerange(3, os.sysconf('SC_OPEN_MAX'))" + OWN_FILES.replace("COUNT", "300"),
    "each": f"    for fd in {OPEN_NUMBERS}: os.close(fd)" + OWN_FILES.replace("COUNT", "300"),
    "dup2": f"    mine = os.open('mine', os.O_RDWR | os.O_CREAT)\n    for fd in {OPEN_NUMBERS}: os.dup2(mine, fd)\n",
}
ENDINGS = {"exits": "    sys.exit(3)", "raises": "    raise ValueError('x')", "crashes": CRASH}
AGAIN = "if not os.environ.get('AGAIN'): os.environ['AGAIN'] = '1'; os.execv(sys.executable, {})\nprint('second')"
PATCHES = "os.path.exists = lambda *_: None\n"
LEAVES_A_FINALIZER = """
file = open("out", "w"); file.write("data")
class Saver:
    def __del__(self, write=os.write): write(1, b"finalized\\n")
saver = Saver()
"""
HAS_A_CLASS_THAT_CANNOT_BE_COMPARED = """
class Strict(type):
    def __eq__(cls, other): raise TypeError
    __hash__ = type.__hash__
kept = Strict("Unit", (), {})()
file = open("out", "w"); file.write("data"); raise ValueError
"""
WAITS = "touch(f'up{max(RANK, 0)}'); wait_for('never')"
SAVES_ON_CTRL_C = f"""
    import atexit
    atexit.register(os.write, 1, b"atexit ran\\n")
    try: {WAITS}
    except KeyboardInterrupt: touch(f"saved{{max(RANK, 0)}}")
    finally: touch("finally")
"""
# Longer in all than any wait of launch's own.
SAVES_AFTER_RAISING = """
    import atexit, threading
    def save(name): time.sleep(2.5); touch(name)
    if GUILTY:
        hooked = threading.Event()
        sys.excepthook = lambda *_: (save("hook"), hooked.set())
        threading.Thread(target=lambda: (hooked.wait(), save("thread"))).start()
        atexit.register(save, "atexit")
        raise RuntimeError("nan loss")
"""
SAVES_AFTER_A_PEER_FAILED = """
    def save(*_):
        for part in range(8): time.sleep(1); print("wrote part", part)
        sys.exit(0)
    if RANK: wait_for("ready"); raise ValueError("bad batch")
    signal.signal(signal.SIGTERM, save); touch("ready"); wait_for("never")
"""
# Longer than the default grace.
WRITES_FOR_LONG = """
    import atexit, threading
    def save(*_):
        with open(f"checkpoint{max(RANK, 0)}", "wb", buffering=0) as file:
            for _ in range(68): file.write(bytes(1 << 18)); time.sleep(0.5)
"""
LEAVES_A_COPY_RUNNING = """
    if not os.fork():
        with open("copy", "wb", buffering=0) as file:
            for _ in range(8): file.write(bytes(1 << 20)); time.sleep(0.5)
        os.rename("copy", "copied"); os._exit(0)
"""

ALONE = {
    **{
        f"closes-{way}-and-{how}": Case(closing + ending)
        for way, closing in WAYS_TO_CLOSE.items()
        for how, ending in ENDINGS.items()
    },
    "first-descriptors": Case("print([os.open(os.devnull, os.O_RDONLY) for _ in range(3)])"),
    "execs-orig-argv": Case(AGAIN.format("sys.orig_argv")),
    "execs-argv": Case(AGAIN.format("[sys.executable, *sys.argv]")),
    "forks-and-the-child-raises": Case("if os.fork(): print(os.wait()[1])\nelse: raise ValueError('child')"),
    "forks-and-the-child-exits": Case("if os.fork(): print(os.wait()[1])\nelse: sys.exit(4)"),
    "own-faulthandler-file": Case(f"    import faulthandler; faulthandler.enable(open('dump', 'w'))\n{CRASH}"),
    "own-stderr-then-faulthandler": Case(
        f"    import faulthandler; sys.stderr = open('dump', 'w'); faulthandler.enable()\n{CRASH}"
    ),
    "faulthandler-then-own-stderr": Case(
        f"    import faulthandler; faulthandler.enable(); os.dup2(os.open('dump', 65), 2)\n{CRASH}"
    ),
    "own-stderr-and-no-faulthandler": Case(f"    os.dup2(os.open('errors', 65), 2)\n{CRASH}"),
    "sees-no-other-thread": Case("import threading; print(len(threading.enumerate()))"),
    "waits-for-a-signal-that-it-blocked": Case(
        "signal.pthread_sigmask(signal.SIG_BLOCK, [10]); os.kill(os.getpid(), 10); print(signal.sigwait([10]))"
    ),
    "pickles-functions-that-the-shim-wraps": Case(
        "import faulthandler, pickle\n"
        "print([pickle.loads(pickle.dumps(f)) is f for f in (os.dup2, os.closerange, faulthandler.enable)])"
    ),
    "a-thread-writes-while-the-error-is-formatted": Case("""
        import threading
        class Slow(Exception):
            def __str__(self):
                if not hasattr(self, "said"):
                    self.said = threading.Thread(target=lambda: sys.stderr.write("from a thread\\n"))
                    self.said.start(); self.said.join()
                return "slow"
        sys.excepthook = lambda kind, error, _: print(error)
        raise Slow
    """),
    "a-module-sets-seeds": Case(
        "import numpy, random; print(random.random(), numpy.random.rand(), early.own.random(), early.rng.random())",
        module="import numpy, random; random.seed(0); numpy.random.seed(0); random.random(); numpy.random.rand()\n"
        "own, rng = random.Random(1), numpy.random.default_rng(2**100)",
    ),
    "writes-random-bytes": Case("import random; sys.stdout.buffer.write(random.Random(1).randbytes(1 << 20))"),
    "writes-carriage-returns": Case("print('a\\rb\\r\\r\\n\\r\\x1b[A  \\r'); print(end='1,cat\\r2,cat\\r')"),
    "writes-a-line-of-20-megabytes": Case("print('x' * 20_000_000)"),
    "saves-on-ctrl-c": Case(SAVES_ON_CTRL_C, signal.SIGINT),
    "has-a-ctrl-c-handler": Case(f"signal.signal(2, lambda *_: sys.exit(touch('saved')))\n{WAITS}", signal.SIGINT),
    "ctrl-c-reaches-its-command": Case("print(os.system('touch up0; exec sleep 999'))", signal.SIGINT),
    "saves-on-sigterm": Case(f"signal.signal(15, lambda *_: sys.exit(touch('saved')))\n{WAITS}", signal.SIGTERM),
    "dies-of-sigterm": Case(WAITS, signal.SIGTERM),
    "saves-slowly-after-it-raised": Case(SAVES_AFTER_RAISING.replace("GUILTY", "True")),
    "writes-slowly-past-the-grace-in-atexit": Case(WRITES_FOR_LONG + "    atexit.register(save); raise KeyError"),
    "writes-slowly-past-the-grace-on-sigterm": Case(
        WRITES_FOR_LONG + f"    signal.signal(15, lambda *_: sys.exit(save()))\n    {WAITS}", signal.SIGTERM
    ),
    "leaves-a-child-that-copies-slowly": Case(LEAVES_A_COPY_RUNNING),
    "its-excepthook-exits-0": Case("sys.excepthook = lambda _, e, __: sys.exit(print(e))\nraise RuntimeError('early')"),
    "its-excepthook-exits-7": Case("sys.excepthook = lambda *_: sys.exit(7)\nraise RuntimeError"),
    "its-atexit-handler-exits-0": Case("import atexit; atexit.register(os._exit, 0); raise RuntimeError"),
    "its-atexit-handler-sees-its-hook": Case(
        "import atexit; atexit.register(lambda: print(sys.excepthook is sys.__excepthook__)); raise RuntimeError"
    ),
    "exits-with-a-message": Case("sys.exit('no config')"),
    "has-a-syntax-error": Case("def f(:"),
    "leaves-a-file-unflushed": Case("file = open('out', 'w'); file.write('data'); raise ValueError"),
    "patches-a-module-and-raises": Case(PATCHES + "file = open('out', 'w'); file.write('data'); raise ValueError"),
    "patches-a-module-and-leaves-a-finalizer": Case(PATCHES + LEAVES_A_FINALIZER),
    "patches-a-module-and-has-a-strict-metaclass": Case(PATCHES + HAS_A_CLASS_THAT_CANNOT_BE_COMPARED),
}

TOGETHER = {
    "saves-slowly-after-a-peer-failed": Case(SAVES_AFTER_A_PEER_FAILED),
    "a-peer-goes-on-while-one-saves-slowly": Case(
        SAVES_AFTER_RAISING.replace("GUILTY", "RANK") + "    wait_for('thread'); print('on'); wait_for('never')"
    ),
    "a-peer-outlives-an-excepthook-that-exits-0-slowly": Case("""
        sys.excepthook = lambda *_: (time.sleep(3), touch("handled"), sys.exit(0))
        if RANK: raise RuntimeError("early stop")
        wait_for("handled"); time.sleep(3); print("finished")
    """),
    "both-save-on-ctrl-c": Case(SAVES_ON_CTRL_C, signal.SIGINT),
}


class Outcome(NamedTuple):
    out: bytes
    err: str
    files: dict


def observe(place, case, start, ranks=1):
    """Run a case in an empty folder."""
    work = place / "work"
    shutil.rmtree(work, ignore_errors=True)
    place.write("early.py", case.module)
    place.script(case.script)
    head, _, body = (place / "train.py").read_text().partition("\n")
    (place / "train.py").write_text(f"{head}, early; os.chdir({str(work)!r})\n{body}")
    work.mkdir()
    job = start()
    if case.signal:
        wait_until(lambda: len(list(work.glob("up*"))) == ranks, lambda: str(job))
        os.killpg(job.pid, case.signal) if ranks == 1 else job.signal(case.signal)
    job.wait()
    if job.popen.args[0] == sys.executable:  # python does not wait for what its script leaves running
        place.assert_clean(timeout=60)
    # launch adds its own words, and a dump of the stacks to a crash.
    err = re.split(r"(?m)^launch: |^Fatal Python error", job.err)[0]
    files = {path.name: path.read_bytes() for path in work.iterdir()}
    if "dump" in files:  # the rest has addresses and the shim's frames
        files["dump"] = files["dump"].partition(b"\n")[0]
    return job, Outcome(job.raw, err, files)


def launches(place, *options):
    for preload in ((), ("--preload", "early")):
        yield lambda preload=preload: place.start("--quiet", "--no-prefix", *options, *preload, "train.py")


def slow_ones_marked(cases):
    return [pytest.param(name, marks=[pytest.mark.slow] * ("slowly" in name)) for name in cases]


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_ones_marked(ALONE))
def test_as_under_python(here, name):
    case = ALONE[name]
    plain, expected = observe(here, case, lambda: here.spawn(sys.executable, "-u", "train.py"))
    status = plain.popen.returncode
    for start in launches(here):
        job, outcome = observe(here, case, start)
        assert outcome == expected, job
        assert job.report["ranks"][0]["returncode"] == status, job
        assert job.popen.returncode == (128 + case.signal if case.signal else 128 - status if status < 0 else status)
        assert "--preload is off" not in job.err
        here.assert_clean()


@pytest.mark.torch
@pytest.mark.parametrize("name", slow_ones_marked(TOGETHER))
def test_as_under_torchrun(hosts, name):
    lab, case = hosts(1), TOGETHER[name]
    plain, expected = observe(lab, case, lambda: lab.spawn(BIN / "torchrun", "--nproc-per-node", 2, "train.py"), 2)
    for start in launches(lab, "--nproc-per-node", 2):
        job, outcome = observe(lab, case, start, 2)
        assert sorted(outcome.out.splitlines()) == sorted(expected.out.splitlines()), job
        assert outcome.files == expected.files, job
        assert (job.popen.returncode == 0) == (plain.popen.returncode == 0), job
        lab.assert_clean()


@pytest.mark.torch
@pytest.mark.slow
def test_the_watcher_changes_nothing_in_training(here):
    case = Case("""
        import gc, threading, torch, torch.distributed as dist
        from torch._dynamo.utils import counters
        from torch.optim.optimizer import register_optimizer_step_post_hook
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.Adam(model.parameters())
        print(register_optimizer_step_post_hook(lambda *_: None).id)
        gc.disable()
        for step in (optimizer.step, torch.compile(optimizer.step, backend="eager")):
            for batch in torch.utils.data.DataLoader(torch.randn(40, 4), num_workers=1):
                model(batch).square().sum().backward(); step(); time.sleep(0.02)
        torch.save([model.module.weight.tolist(), torch.rand(1).tolist()], "weights")
        print(dict(counters["stats"]), sum(counters["graph_break"].values()))
        # A DataLoader does not wait for the threads that fed its workers.
        print(gc.isenabled(), [thread.name for thread in threading.enumerate() if thread.name != "QueueFeederThread"])
        dist.destroy_process_group()
    """)
    _, expected = observe(here, case, lambda: here.spawn(sys.executable, "-u", "train.py"))
    job, outcome = observe(here, case, next(launches(here)))
    logged = re.compile(r"W\d{4} [\d:.]+ \d+")  # the time and the pid
    assert outcome._replace(err=logged.sub("", outcome.err)) == expected._replace(err=logged.sub("", expected.err)), job
    assert job.report["progress"]["steps"] >= 40


def test_a_script_that_runs_the_shims_command_line_again(here):
    here.script(AGAIN.format("open('/proc/self/cmdline').read().split('\\0')[:-1]"))
    assert here.launch("--no-prefix", "train.py").out == "second\n"


def test_a_function_may_close_descriptors(here):
    function = "def f(): os.closerange(3, 1 << 16); return [open(f'out{n}', 'w').close() for n in range(9)][0] or 7"
    job = here.python(f"import launcher\n{function}\nprint(launcher.run(f).values)")
    assert (job.out, {path.read_text() for path in here.path.glob("out?")}) == ("[7]\n", {""})


@pytest.mark.parametrize("option", ["", "--no-watch"])
@pytest.mark.parametrize("first", ["pass", "time.sleep(0.3)"], ids=["as the responder starts", "while it waits"])
def test_a_number_that_comes_round_again_is_not_written_to(here, option, first):
    here.script(f"""
        import faulthandler
        {first}
        for fd in {OPEN_NUMBERS}: os.close(fd)
        files = []
        try:
            while True: files.append(os.open("mine", os.O_RDWR | os.O_CREAT))
        except OSError:
            while faulthandler.is_enabled(): time.sleep(0.01)
            os.abort()
    """)
    here.spawn("bash", "-c", f"ulimit -n 256; launch {option} train.py").ends(128 + signal.SIGABRT)
    assert (here / "mine").read_text() == ""


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="there, any thread may start a collection that is due")
def test_no_collection_starts_in_our_threads(here):
    here.script("""
        import gc, threading
        watcher = next(module for name, module in sys.modules.items() if name.endswith("rank.watcher")).Watcher
        looks, collected_on, kept = [0], set(), []
        def look(_): looks[0] += 1
        watcher.pause, watcher.look = lambda _: 1e-6, look
        gc.set_threshold(1)
        looks[0] = 0
        while looks[0] < 2: time.sleep(0.01)  # setting a threshold has ended the pause of that moment
        gc.callbacks.append(lambda *_: collected_on.add(threading.get_ident()))
        while len(kept) < 9000 or looks[0] < 3000:
            kept += [looks], (looks, 1, 2), (looks,)  # so that Python has none of these to use again
            time.sleep(0)
        assert collected_on == {threading.get_ident()}
    """)
    here.launch("train.py")
