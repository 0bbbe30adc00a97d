"""Scripts and checks that several test files share."""

import re

from harness import EXAMPLES

AWKWARD = ['{"a": [1, "b c"]}', "", "'q' \"r\"", "$HOME", "a;b", "*", "two\nlines", "--help", "--", "--hosts", "\udcff"]
SHOW_ENV = "print(json.dumps(dict(os.environ)))"
IDLE = "print('up'); wait_for('go'); print('done')"

# Every way of getting away from a launcher: a fork, a daemon in a session of its own, and ignoring SIGTERM.
UNRULY = """
    stubborn = "import signal, time; signal.signal(15, signal.SIG_IGN); print('up', flush=True); time.sleep(999)"
    subprocess.Popen([sys.executable, "-S", "-c", stubborn])
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.write(1, b"up\\n")
            time.sleep(999)
        os._exit(0)
    wait_for("go")
"""

# A rank and its forks share a lock, which is free only once the last of them is gone.
ONE_ATTEMPT_AT_A_TIME = """
    import fcntl
    for earlier in range(ATTEMPT):
        try: fcntl.flock(open(f"attempt{earlier}-{RANK}", "a"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError: touch("overlap")
    held = os.open(f"attempt{ATTEMPT}-{RANK}", os.O_RDWR | os.O_CREAT); fcntl.flock(held, fcntl.LOCK_EX)
"""

# save() writes a checkpoint in place, at 2 MiB a second, until `done()`. One that is whole ends in COMPLETE.
SAVE_SLOWLY = """
    def save(done, name=f"checkpoint{RANK}"):
        with open(name, "wb", buffering=0) as file:
            while not done(): file.write(bytes(1 << 19)); time.sleep(0.25)
            file.write(b"COMPLETE")
    def after(seconds): return lambda end=time.monotonic() + seconds: time.monotonic() > end
    def told_to(): return os.path.exists("finish")
"""


def is_complete(checkpoint):
    return checkpoint.exists() and checkpoint.read_bytes().endswith(b"COMPLETE")


THROTTLE = "tc qdisc add dev eth0 root tbf rate 2mbit burst 32k latency 200ms"
CROWD = """
    import resource, socket
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
    crowd = [socket.create_connection(("node1", 29500)) for _ in range(1000)]
    print("crowded"); wait_for("go")
"""

TWO_BY_TWO = ("sbatch", "--nnodes", 2, "--gpus-per-node", 2, "--wait")
PREPARE_EXAMPLE = ("--prepare", EXAMPLES / "make_cache.py", "--prepare-dir", "cache")
PRELOAD_EXAMPLE = ("--preload", "torch,torch._dynamo")  # its optimizer imports the second

# The example, held on its first run just after the checkpoint of step 20, until a file or a signal releases it.
HELD_EXAMPLE = f"""
    import pathlib, runpy
    replace = pathlib.Path.replace
    def replace_then_hold(self, target):
        replace(self, target)
        if not os.path.exists("held"):
            touch("held")
            print("holding")
            signal.pause()
    pathlib.Path.replace = replace_then_hold
    runpy.run_path({str(EXAMPLES / "train.py")!r}, run_name="__main__")
"""


def with_gpus(place):
    """Give the hosts four GPUs. Those listed in bin/busy are in use."""
    stand_in = """
        #!/bin/sh
        case $1 in
          -L) for n in 0 1 2 3; do echo "GPU $n: Test (UUID: GPU-a$n)"; done ;;
          --query-compute-apps*) cat "$(dirname "$0")/busy-$(hostname)" 2>/dev/null || true ;;
        esac
    """
    place.write("bin/nvidia-smi", stand_in, executable=True)
    place.env["PATH"] = f"{place / 'bin'}:{place.env['PATH']}"


def trained_weights(output, ranks):
    """Check that the example was distributed and learned, and return its final weights."""
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] - 1, output
    assert len(set(re.findall(r"first batch (\w+)", output)[-ranks:])) == ranks, output
    weights = re.findall(r"weights (\w+)", output)[-ranks:]
    assert weights == [weights[0]] * ranks, output
    return weights[0]
