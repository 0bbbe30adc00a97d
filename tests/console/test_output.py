"""Ranks' output, in a pipe and on a terminal."""

import re
import subprocess
import threading
from itertools import pairwise

import pytest
from harness import LAUNCH, wait_until
from hypothesis import given
from hypothesis import strategies as st
from samples import IDLE
from terminal import Terminal

from launcher.console.lines import LineAssembler
from launcher.console.sink import Worker

BARS = """
    from tqdm import tqdm
    with tqdm(total=100, desc=f"shard{RANK}", mininterval=0) as bar:
        for _ in range(40): bar.update()
        print("log line", RANK)
        wait_for("go")
        for _ in range(60): bar.update()
"""


def test_lines_are_never_torn(hosts):
    lab = hosts(2)
    lab.script("""
        for n in range(300):
            line = str(RANK).encode() * (3_000_000 if n == 7 else n * 37) + b"\\n"
            for part in (line[:5], line[5:]): (sys.stdout if n % 2 else sys.stderr).buffer.write(part)
    """)
    lines = lab.spawn("bash", "-c", "launch --quiet --hosts 'node[1-2]:2' train.py 2>&1 | cat").ends().out.splitlines()
    expected = [
        f"[node{r // 2 + 1}:{r}] " + str(r) * (3_000_000 if n == 7 else n * 37) for r in range(4) for n in range(300)
    ]
    assert sorted(lines) == sorted(expected)


def test_bytes_a_last_line_and_a_child_that_holds_the_pipe(here):
    here.script("subprocess.Popen(['sleep', '999']); os.write(2, b'err\\n'); os.write(1, b'\\xff\\0\\r\\n\\nlast')")
    job = here.launch("--hosts", "localhost:1", "--quiet", "train.py")
    assert (job.raw, job.err) == (
        b"[localhost:0] \xff\0\r\n[localhost:0] \n[localhost:0] last\n",
        "[localhost:0] err\n",
    )
    here.assert_clean()


@pytest.mark.slow
@given(
    st.lists(st.sampled_from([b"a", b"bc", b"\n", b"\r\n", b"\r", b" ", b"\xff", b"\x1b[A"])).map(b"".join),
    st.lists(st.integers(0, 40)),
)
def test_lines_survive_any_split(data, cuts):
    lines, edges = LineAssembler(), [0, *sorted(cuts), 9999]
    found = b"".join(lines.feed(data[a:b]) for a, b in pairwise(edges)) + lines.flush()
    assert found == data


@given(st.lists(st.integers(0, 300)))
def test_of_a_tqdm_bar_only_replaced_frames_go(cuts):
    frames = [b"\r %d%%|#| %d/9 [00:0%d<00:01, 9it/s]" % (n, n, n) for n in range(4)]
    data = b"a\rb\n" + frames[0] + frames[1] + b"text\n" + frames[2] + frames[3] + b"\nc\r"
    lines, edges = LineAssembler(), [0, *sorted(cuts), 9999]
    found = b"".join(lines.feed(data[a:b]) for a, b in pairwise(edges)) + lines.flush()
    assert found == b"a\rb\n" + frames[1][1:] + b"text\n" + frames[3][1:] + b"\nc\r"


def test_carriage_returns_in_text_and_in_an_error(here):
    here.script('print("row a\\rrow b"); raise ValueError("cannot parse: id,label\\r1,cat")')
    job = here.launch("--hosts", "localhost:1", "--log-dir", "logs", "train.py", status=1)
    assert job.raw == b"[localhost:0] row a\rrow b\n"
    assert b"row a\rrow b\n" in next(here.path.glob("logs/*/*/*.log")).read_bytes()
    assert job.verdict["summary"].endswith(r"raised ValueError: cannot parse: id,label\r1,cat")


def test_without_prefixes_two_last_lines_do_not_join(here):
    assert here.launch("--nproc-per-node", 2, "--no-prefix", here.script("print(end='x')")).out == "x\nx"


COUNTER = "for n in range(3): print(end=f'\\rstep {n}')\nwait_for('go'); print()"


def test_a_counter_that_redraws_itself_is_live_on_a_terminal(here):
    terminal = Terminal(here, LAUNCH, "--quiet", "--hosts", "localhost:1", here.script(COUNTER)).shows("] step 2")
    (here / "go").touch()
    assert terminal.ends().rows == ["[localhost:0] step 2"]


@pytest.mark.slow
def test_a_counter_that_redraws_itself_reaches_a_pipe_whole_before_its_newline(here):
    job = here.start("--no-prefix", here.script(COUNTER)).sees("step 2")
    (here / "go").touch()
    assert job.ends().raw == b"\rstep 0\rstep 1\rstep 2\n"


def test_timestamps_hidden_ranks_and_log_files(here):
    here.script(
        "print('out', ATTEMPT); print('err', file=sys.stderr); touch(str(RANK)); wait_for(str(1 - RANK)); "
        "sys.exit(1 - ATTEMPT)"
    )
    options = ("--nproc-per-node", 2, "--max-restarts", 1, "--show-ranks", 1, "--timestamps", "--log-dir", "logs")
    job = here.launch(*options, "train.py")
    assert re.fullmatch(r"(\d\d:\d\d:\d\d\.\d{3} \[\S+:1\] out [01]\n){2}", job.out)
    folder = here / "logs" / job.report["run_id"]
    found = {str(path.relative_to(folder)): sorted(path.read_text().splitlines()) for path in folder.rglob("*.log")}
    assert found == {f"attempt-{a}/rank-{r}.log": ["err", f"out {a}"] for a in (0, 1) for r in (0, 1)}


def test_dedup(hosts):
    lab = hosts(2)
    lab.script("""
        touch(str(RANK))
        for rank in range(4): wait_for(str(rank))
        for _ in range(2): print(f"[rank{RANK}]:W1225 10:00:0{RANK}.1 {os.getpid()} torch/_dynamo/x.py:1] graph break")
        if RANK == 2: print("mine")
    """)
    job = lab.launch("--hosts", "node[1-2]:2", "--dedup", "--log-dir", "logs", "train.py")
    assert [line.rpartition("1] ")[2] for line in job.out.splitlines()] == ["graph break  [x4 ranks]"] * 2 + [
        "[node2:2] mine"
    ]
    assert [path.read_text().count("graph break") for path in lab.path.glob("logs/*/*/*.log")] == [2] * 4


def test_bars_become_an_occasional_line_in_a_pipe(here):
    job = here.start("--log-dir", "logs", here.script(BARS)).sees("shard0")
    (here / "go").touch()
    for text in (job.ends().err, next(here.path.glob("logs/*/*/*.log")).read_text()):
        bars = [line for line in text.split("\n") if "shard0" in line]
        assert 2 <= len(bars) < 10
        assert "100/100" in bars[-1]
        assert "\r" not in text


def test_nested_bars_do_not_flood(here):
    here.script(
        "from tqdm import trange\nfor _ in trange(5, mininterval=0):\n"
        " for _ in trange(50, mininterval=0, leave=False): pass\nprint('end', file=sys.stderr)"
    )
    lines = here.launch("--quiet", "--no-prefix", "train.py").err.splitlines()
    assert len(lines) < 10, lines
    assert ("5/5" in lines[-2], lines[-1]) == (True, "end")


def test_bars_are_live_on_a_terminal(hosts):
    lab = hosts(2)
    terminal = Terminal(lab, LAUNCH, "--hosts", "node[1-2]", lab.script(BARS)).shows("40/100", 2).shows("log line", 2)
    assert sorted(row[:21] for row in terminal.rows[1:3]) == ["[node1:0] log line 0", "[node2:1] log line 1"]
    assert [row[:16] for row in terminal.rows[3:]] == ["[node1:0] shard0", "[node2:1] shard1"]
    assert len({terminal.screen.buffer[row][1].fg for row in (1, 2)} - {"default"}) == 2
    (lab / "go").touch()
    rows = terminal.ends().rows
    assert (len(rows), sum("100/100" in row for row in rows)) == (6, 2), rows


def test_progress_is_live_and_then_gone(hosts):
    lab = hosts(2)
    lab.script("if os.uname()[1] == 'node2': wait_for('go')", "prep.py")
    lab.script("print('hello')")
    (lab / "cache").mkdir()
    lab.sh("node2", "mount -t tmpfs none cache")
    terminal = Terminal(
        lab, LAUNCH, "--hosts", "node[1-2]", "--prepare", "prep.py", "--prepare-dir", "cache", "train.py"
    )
    terminal.shows("preprocessing on node2 (")
    (lab / "go").touch()
    assert [row[:7] for row in sorted(terminal.ends().rows)] == ["[node1:", "[node2:", *["launch:"] * 3]


def test_no_color_and_ctrl_c(here):
    terminal = Terminal(here, LAUNCH, here.script(IDLE), env={"NO_COLOR": "1"}).shows("] up")
    terminal.type("\x03")
    assert b"\x1b" not in terminal.ends(130).raw
    here.assert_clean()


def test_a_debugger_on_another_host(hosts):
    lab = hosts(2)
    terminal = Terminal(
        lab,
        LAUNCH,
        "--hosts",
        "node[1-2]",
        "--debug-rank",
        1,
        lab.script("secret = 40 + RANK\nbreakpoint()\nprint('on')"),
    )
    terminal.shows("[node2:1] (Pdb)").type("p secret + 1\n")
    terminal.shows("[node2:1] 42").type("continue\n")
    assert "[node2:1] on" in terminal.ends().rows


def test_a_debugger_fed_by_a_pipe_and_a_breakpoint_without_one(here):
    here.script("breakpoint()\nprint('read', len(sys.stdin.read()))")
    job = here.start("--nproc-per-node", 2, "--debug-rank", 0, "train.py", stdin=subprocess.PIPE)
    job.popen.communicate(b"p 6 * 7\ncontinue\n" + b"x" * 300_000)
    assert all(text in job.ends().out for text in ("(Pdb) 42", "read 300000", ":1] read 0"))
    assert "--debug-rank 1" in job.err


def test_ps_stacks_and_stop(hosts):
    lab = hosts(2)
    lab.script("def odd(): print('up'); time.sleep(999)\nif RANK == 3: odd()\nprint('up'); time.sleep(999)")
    job = lab.start("--hosts", "node[1-2]:2", "train.py", "a b").sees("] up", 4)
    run, _, stage, *rest = lab.command("ps").out.splitlines()[1].split(None, 3)
    assert (stage, rest[0].split()[2:]) == ("train", ["4", "node[1-2]", "train.py", "'a", "b'"])
    assert lab.sh("head", "stat -c %a /tmp/launch-0 /tmp/launch-0/runs/*").split() == ["700", "600"]
    stacks = lab.command("stacks").out
    assert "ranks 0-2 are in <module> at train.py:8" in stacks
    assert "rank 3 is in odd at train.py:6" in stacks
    killed = lab.start("train.py").sees("] up")
    assert "several jobs" in lab.command("stop", status=2).err
    lab.command("stop", run[-4:])
    assert (job.ends(143).report["run_id"], job.verdict["kind"]) == (run, "interrupted")
    killed.signal(9)
    lab.assert_clean()
    assert lab.command("ps").out == ""


def test_waiting_lines_join_and_keep_their_order():
    worker, gate, calls = Worker(lambda: None, print), threading.Event(), []
    out, err = (lambda data: calls.append(("out", data))), (lambda data: calls.append(("err", data)))
    worker.put(gate.wait)
    for writer, data in ((out, b"a"), (out, b"b"), (err, b"c"), (out, b"d")):
        worker.write(writer, data)
    worker.put(lambda: calls.append("task"))
    worker.write(out, b"e")
    gate.set()
    wait_until(lambda: not worker.backlog)
    worker.write(out, b"f")
    wait_until(lambda: not worker.backlog)
    worker.close()
    assert calls == [("out", b"ab"), ("err", b"c"), ("out", b"d"), "task", ("out", b"e"), ("out", b"f")]
