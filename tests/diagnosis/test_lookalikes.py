"""The exception object decides, and text that resembles a known error does not."""

import pytest

HANDLED = "import logging\ntry: open('nosuch.pt')\nexcept OSError: logging.exception('starting afresh')\n"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "kind", "says"),
    [
        ("try: open('nosuch')\nexcept FileNotFoundError: {}['rate']", "python-exception", "KeyError: 'rate'"),
        ("try: import nosuch\nexcept ImportError: 1 / 0", "python-exception", "ZeroDivisionError"),
        ("try: int('auto')\nexcept ValueError: bytearray(1 << 60)", "host-oom", "MemoryError"),
        ("raise RuntimeError('the sampler returned 139 rows')", "python-exception", "139 rows"),
        ("raise ValueError('expected signal 8 kHz')", "python-exception", "signal 8 kHz"),
        ("raise KeyError('no xid 79 in code 137')", "python-exception", "xid 79"),
        ("raise RuntimeError('no label for \"CUDA out of memory\"')", "python-exception", "no label for"),
        ("raise ConnectionError('S3: connection closed by peer')", "python-exception", "S3: connection closed"),
        ("raise OSError(28, 'plein')", "disk-full", "plein"),
        (HANDLED + "sys.exit('the loss is NaN')", "exit-code", "the loss is NaN"),
        (HANDLED + "print('the loss is NaN', file=sys.stderr); sys.exit(1)", "exit-code", "the loss is NaN"),
        (r"raise ValueError('a\x1b[2J\x9b\u202eb')", "python-exception", "ValueError: ab\n"),
    ],
)
def test_a_ranks_own_error(here, script, kind, says):
    job = here.launch("--nproc-per-node", 2, here.script("RANK or time.sleep(999)\n" + script), status=1)
    assert (job.verdict["kind"], job.verdict["ranks"], job.verdict["measured"]) == (kind, [1], True)
    assert says in job.err[job.err.rindex("launch: ") :]


def test_a_line_on_stdout_shows_that_it_got_past_an_error(here):
    """Two pipes have no order between them, so the line waits until launch has read the error."""
    job = here.start(here.script(HANDLED + "wait_for('go'); print('the loss is NaN'); sys.exit(3)")).sees("Errno 2")
    (here / "go").touch()
    assert (job.ends(3).verdict["kind"], job.verdict["evidence"]) == ("exit-code", ["it last printed: the loss is NaN"])


def test_a_huge_message_gives_a_short_verdict(here):
    job = here.launch(here.script("raise ValueError('x' * 5_000_000)"), status=1)
    assert len(job.err[job.err.rindex("launch: ") :]) < 1000
