"""A terminal shows each distinct error once. Everything else keeps all."""

import math

import pytest
from harness import LAUNCH
from terminal import Terminal

from launcher.console.folding import ErrorCollapser
from launcher.diagnosis.gist import gist_of

TOGETHER = "touch(str(RANK))\nfor n in range(4): wait_for(str(n))\n"


def traceback(error, line=7):
    return f'Traceback (most recent call last):\n  File "/job/t.py", line {line}, in <module>\n    go()\n{error}\n'


def folded(*printed):
    """Return what is shown, of pieces of (rank, text) that arrive a second apart."""
    shown = []
    folder = ErrorCollapser(lambda note: shown.append(note.partition(" (")[0]))
    folder.gist_of = gist_of
    for now, (rank, text) in enumerate(printed):
        folder.add(rank, 2, text.encode(), lambda lines: shown.append(lines.decode()), now / 4)
        folder.release(now / 4 + 0.2)
    folder.release(math.inf)
    return shown


def test_equal_errors_may_differ_in_numbers_but_not_in_words_or_lines():
    first, other_words, other_line = traceback("KeyError: 1"), traceback("KeyError: 'a'"), traceback("KeyError: 1", 70)
    shown = folded((0, first), (1, traceback("KeyError: 22")), (2, other_words), (3, other_line))
    assert shown == [first, other_words, other_line, "rank 1 printed the same error as rank 0"]


def test_what_a_rank_prints_around_a_folded_error_is_shown():
    error = traceback("KeyError: 1")
    assert folded((0, error), (1, f"before\n{error}after\n"))[1:3] == ["before\n", "after\n"]


def test_a_rank_that_repeats_itself_is_shown_each_time():
    assert folded((0, traceback("KeyError: 1")), (0, traceback("KeyError: 1"))) == [traceback("KeyError: 1")] * 2


def test_half_a_traceback_is_never_folded():
    half = traceback("")[:-1]
    assert folded((0, half), (1, half)) == [half, half]


def test_a_time_out_folds_with_the_abort_that_follows_it():
    timed_out = "[rank1]:[E101 10:00:00.0 ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout\n"
    dump = 'Fatal Python error: Aborted\n\nThread 0x01 (most recent call first):\n  File "t.py", line 1 in f\n'
    assert folded((1, timed_out), (1, dump), (2, dump)) == [dump, "rank 1 timed out"]


def test_equal_tracebacks_show_once_and_log_files_keep_all(here):
    script = here.script(TOGETHER + "raise ValueError(f'bad batch {RANK}')")
    rows = Terminal(here, LAUNCH, "--nproc-per-node", 4, "--log-dir", "logs", script).ends(1).rows
    assert sum("Traceback" in row for row in rows) == 1, rows
    assert any("printed the same error as rank" in row for row in rows), rows
    assert ["Traceback" in log.read_text() for log in here.path.glob("logs/*/*/*.log")] == [True] * 4
    assert here.launch("--nproc-per-node", 4, script, status=1).err.count("Traceback") == 4


def test_a_traceback_shows_while_its_rank_goes_on(here):
    here.script("import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()\nwait_for('go')")
    terminal = Terminal(here, LAUNCH, "train.py").shows("ZeroDivisionError")
    (here / "go").touch()
    terminal.ends()


@pytest.mark.torch
@pytest.mark.slow
def test_real_victims_fold(here):
    here.script("""
        import torch.distributed as d
        d.init_process_group("gloo")
        d.barrier()
        if RANK == 1: raise ValueError("bad batch")
        d.barrier()
    """)
    rows = Terminal(here, LAUNCH, "--nproc-per-node", 3, "train.py", size=(60, 200)).ends(1).rows
    printed = [row for row in rows if row.startswith("[")]
    assert "ValueError: bad batch" in printed[-1], rows
    assert all(":1] " in row for row in printed), rows
    assert any("lost a peer" in row for row in rows), rows
