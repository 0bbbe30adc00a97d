"""Every way of saving a file gives the same text."""

import codecs
import json

import pytest

from launcher.text.files import read_lines

TEXTS = [
    "n1\nn2",
    "A=é\nA=é",
    "A=€5\nB=“x” \u2013 y\nNCCL_DEBUG=INFO",
    "a\u00a0slots=2\u200b\nb slots=2",
    "P=pä§§wörd\nUSER=José",
    "# 主节点\nnode1 slots=8",
    "# coding: latin-1\nA=é",
    "K=$%^&*()_+{}|:<>?~!@#\n" * 3,
    "\x1b[01;31m\x1b[Kno\x1b[m\x1b[Kde1:2",
    "node1 slots=8\n" * 3000 + "# é",
    "",
]
WAYS = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    return read_lines(str(tmp_path / "file"), "file")


@pytest.mark.parametrize("encoding", WAYS)
@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_encodings(tmp_path, text, encoding):
    data = text.encode(encoding, errors="ignore")
    assert read(tmp_path, data) == data.decode(encoding).split("\n")


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("comment", ["主节点".encode("gbk"), "、サーバー".encode("shift_jis"), b"caf\xe9", b"\0"])
def test_a_comment_in_another_code_page_spoils_no_other_line(tmp_path, mark, comment):
    first, _, last = read(tmp_path, mark + b"a slots=2\n# " + comment + b"\nb slots=1")
    assert (first, last) == ("a slots=2", "b slots=1")


LOG = '\x1b[32mstep 1\x1b[0m\nTraceback (most recent call last):\n  File "t.py", line 1, in f\nValueError: Größe\n'


@pytest.mark.thorough
@pytest.mark.parametrize(
    "data",
    [
        *(LOG.encode(encoding) for encoding in WAYS if encoding != "cp1252"),
        b"\xe2\x96 torn\n" + LOG.encode(),
        bytes(9001) + b"\n" + LOG.encode(),
        b"job\n" + bytes(range(256)) * 9 + b"\n" + LOG.encode(),
        ("x" + "█" * 9999 + "\n" + LOG).encode(),
        ("😀" * 9999 + "\n" + LOG).encode("utf-16") + b"\0",
    ],
    ids=lambda data: str(len(data)),
)
def test_logs(here, data):
    (here / "log").write_bytes(data)
    assert json.loads(here.command("explain", "--json", "log").out)["summary"].endswith("ValueError: Größe")
