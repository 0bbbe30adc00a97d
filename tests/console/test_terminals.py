"""What ranks see of a terminal, and a debugger in one."""

import random

import pytest
from harness import LAUNCH
from terminal import Terminal

from launcher.console.lines import LineAssembler

ASK = "json.dump([*map(os.isatty, range(3)), os.isatty(2) and os.get_terminal_size(2).columns], open('seen', 'w'))"
BARS = """
    from rich.progress import Progress
    with Progress(auto_refresh=False) as bars:
        tasks = [bars.add_task(f"{name}-{RANK}", total=4) for name in ("epoch", "batch")]
        for step in range(4):
            for task in tasks: bars.advance(task)
            bars.refresh()
            if step == 1:
                print(f"halfway-{RANK}")
                bars.refresh()
                wait_for("go")
"""


@pytest.mark.parametrize(
    ("line", "seen"),
    [
        ("--no-prefix train.py", "[false, true, true, 110]"),
        ("--no-prefix train.py >out", "[false, false, true, 110]"),
        ("--no-tty train.py", "[false, false, false, false]"),
        ("--tty --no-prefix train.py >out 2>&1", "[false, true, true, 80]"),
    ],
)
def test_ranks_see_what_launch_sees(here, line, seen):
    here.script(ASK)
    Terminal(here, "sh", "-c", f"exec {LAUNCH} {line}").ends()
    assert (here / "seen").read_text() == seen


def test_a_terminal_changes_and_loses_no_byte_and_starts_no_pager(here):
    here.script("os.system('${PAGER} /dev/null')\nos.write(1, bytes(range(14, 256)) * 5000 + b'\\n\\x04\\t\\r\\n')")
    job = here.launch("--tty", "--no-prefix", "train.py", env={"PAGER": "sleep 999"})
    assert job.raw == bytes(range(14, 256)) * 5000 + b"\n\x04\t\r\n"


def test_richs_bars_are_live_on_every_host_and_end_as_one_frame(hosts):
    lab = hosts(2)
    terminal = Terminal(lab, LAUNCH, "--hosts", "node[1-2]", "--log-dir", "logs", lab.script(BARS))
    terminal.shows(" 50%", 4).shows("] halfway-", 2)
    (lab / "go").touch()
    rows = [row.split() for row in terminal.ends().rows if row.startswith("[")]
    assert sorted(row[1] for row in rows) == [f"{name}-{n}" for name in ("batch", "epoch", "halfway") for n in (0, 1)]
    assert sum("100%" in row for row in rows) == 4
    assert all(b"\x1b[1A" not in path.read_bytes() for path in lab.path.glob("logs/*/*/*.log"))


@pytest.mark.slow
def test_a_spinner_that_is_wiped_takes_no_line_with_it(here):
    script = """
        from rich.console import Console
        for n in range(2):
            with Console().status("working"): print("during", n)
            print("after", n)
        print("\\x1b[2A\\x1b[2Jend")
    """
    rows = Terminal(here, LAUNCH, "--quiet", "--nproc-per-node", 2, here.script(script)).ends().rows
    for rank in (0, 1):
        said = [row.partition("] ")[2] for row in rows if f":{rank}] " in row]
        assert said == ["during 0", "after 0", "during 1", "after 1", "end"], rows


@pytest.mark.slow
def test_a_bar_that_only_redraws_itself_hides_no_hang(here):
    script = """
        from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
        with Progress(SpinnerColumn(), *Progress.get_default_columns(), TimeElapsedColumn()) as bars:
            for _ in bars.track(range(50)): time.sleep(0.1)
            touch("advanced"); bars.add_task("waiting", total=None); time.sleep(999)
    """
    here.launch("--tty", "--hang-timeout", 4, here.script(script), status=124, env={"TERM": "xterm"})
    assert (here / "advanced").exists()


def test_redrawn_rows_in_pieces_of_any_size():
    back = b"\r\x1b[2K\x1b[1A\x1b[2K"
    stream = b"a\nb\x1b[?25l0\n0" + back + b"said\n1\n1" + back + b"2\n\x1b[32m2\x1b[0m\n\x1b[?25hend"
    chance = random.Random(0)
    for _ in range(200):
        lines, cuts = LineAssembler(is_a_terminal=True), sorted(chance.sample(range(len(stream)), 12))
        pieces = (stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
        assert b"".join(map(lines.feed, pieces)) + lines.flush() == b"a\nsaid\n2\n\x1b[32m2\x1b[0m\nend"


def test_pdb_as_under_python(hosts):
    lab = hosts(2)
    lab.script("if RANK == 1:\n  breakpoint()\n  print('goes on')\nwhile True: time.sleep(0.01)")
    line = f"trap : INT; {LAUNCH} --hosts node[1-2] --debug-rank 1 --max-restarts 1 train.py; echo status $?; stty -a"
    terminal = Terminal(lab, "sh", "-c", line, size=(90, 110))
    terminal.shows("[node2:1] (Pdb)").type("p 6 * 8\x7f7\n")
    terminal.shows("] 42").shows("(Pdb)", 2).type("\x1b[A\n")
    terminal.shows("] 42", 2).shows("(Pdb)", 3).type("\x03")
    terminal.shows("--KeyboardInterrupt--").shows("(Pdb)", 4).type("c\n")
    terminal.shows("] goes on").type("\x03")
    terminal.shows("Program interrupted").shows("(Pdb)", 5).type("q\n")
    screen = "\n".join(terminal.ends().rows)
    assert screen.count("[node2:1] (Pdb) p 6 * 7") == 2
    assert ("status 1" in screen, "restarting" in screen, " icanon" in screen, " echo " in screen) == (1, 0, 1, 1)


def test_ctrl_c_stops_a_job_that_shows_no_prompt(here):
    terminal = Terminal(here, LAUNCH, "--debug-rank", 0, here.script("print('up'); time.sleep(999)"))
    terminal.shows("] up").type("\x03")
    assert "stopping" in "\n".join(terminal.ends(130).rows)
