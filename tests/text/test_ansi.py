"""Terminal escapes."""

from launcher.text import ansi

TEXT = "\x1b[1;31mré\x1b[0m\x1b[2K\x1b[?25l\td\x07\n"


def test_each_use_keeps_what_it_needs():
    assert ansi.strip(TEXT) == "ré\td\x07\n"
    assert ansi.printable(TEXT + "\x1b") == "ré\td\n"
    assert ansi.one_row(TEXT.encode() + b"\xff") == "\x1b[1;31mré\x1b[0md".encode() + b"\xff"
