"""A file gives the text that was saved, or is refused."""

import codecs
import json

import pytest
import yaml

from launcher import LaunchError
from launcher.config.hosts import hostfile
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
    "A=" + "é" * 100_000,
    "A=Ã©\ufffd",
    "",
]
WAYS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]


def read(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    return read_lines(str(tmp_path / "file"), "file")


@pytest.mark.parametrize(("mark", "encoding"), WAYS)
@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_encodings(tmp_path, text, mark, encoding):
    assert read(tmp_path, mark + text.replace("\n", "\r\n").encode(encoding)) == text.split("\n")


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16-le", 1), ("utf-16-be", 1), ("utf-32", 1)])
def test_a_value_in_another_encoding_is_refused(tmp_path, encoding, line):
    with pytest.raises(LaunchError, match=f"not UTF-8 text, in line {line}"):
        read(tmp_path, "A=1\nB=http://a#é # c".encode(encoding))


def test_utf_16_that_is_cut_off_is_refused(tmp_path):
    with pytest.raises(LaunchError, match="damaged UTF-16"):
        read(tmp_path, "A=1".encode("utf-16")[:-1])


@pytest.mark.parametrize("comment", ["# café", "// café", "/* café */"])
def test_a_hostfiles_comments_may_be_in_windows_1252(tmp_path, comment):
    (tmp_path / "hosts").write_text(f"{comment}\na slots=2 {comment}", encoding="cp1252")
    assert [(host.name, host.slots) for host in hostfile.load(str(tmp_path / "hosts"))] == [("a", 2)]


def test_so_may_those_of_yaml(tmp_path):
    assert yaml.safe_load("\n".join(read(tmp_path, b"# caf\xe9\na: 1 # caf\xe9"))) == {"a": 1}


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
        *(mark + LOG.encode(encoding) for mark, encoding in WAYS),
        ("é" * 700_000 + "\n" + LOG).encode(),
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
