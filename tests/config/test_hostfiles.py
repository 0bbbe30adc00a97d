import codecs

import pytest
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import LaunchError
from launcher.config.hosts import hostfile, selection


def slots(text):
    return [(host.label, host.slots) for host in hostfile.parse(text.split("\n"), "hostfile")]


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "deepspeed": [("node1", 8), ("node2", 8), ("node3", 4)],
        "openmpi": [("node1", 8), ("node2", 8), ("node3", 4)],
        "mpich": [("node1", 8), ("node2", 8), ("node3", 4)],
        "pbs": [("node1", 2), ("node2", 2)],
        "sge": [("node1", 8), ("node2", 8)],
        "bare": [("node1", None), ("node2", None)],
        "ranges": [("gpu08", 8), ("gpu09", 8), ("gpu10", 8), ("gpu15", 8), ("fd00::7", 4)],
    }.items(),
)
def test_the_example_of_each_dialect(name, expected):
    assert [(host.name, host.slots) for host in hostfile.load(f"{ROOT}/hostfiles/{name}.txt")] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("b SLOTS = 2\n\ta\tSlots=1 # x", [("b", 2), ("a", 1)]),
        ("b\na\nB\nb", [("b", 3), ("a", None)]),
        ("a : 2\na:3", [("a", 5)]),
        ("a 4 b 2", [("a", 4), ("b", 2)]),
        ("a 4", [("a", 4)]),
        ("\x1b[01;31m\x1b[Kno\x1b[m\x1b[Kde1:2", [("node1", 2)]),
        ("a 2 all.q@a 0\nb 3 gpu <NULL>", [("a", 2), ("b", 3)]),
        ("a, b,", [("a", None), ("b", None)]),
        ("a slots=0\nb cpu=2", [("b", 2)]),
        ("/* a\nb */ c slots=1 // d", [("c", 1)]),
        ("a\u00a0slots=2\u200b", [("a", 2)]),
        ("::1 slots=2\n[fe80::1%eth0]:3\n10.0.0.1:4", [("::1", 2), ("fe80::1%eth0", 3), ("10.0.0.1", 4)]),
        ("a port=22\na port=23", [("a:22", None), ("a:23", None)]),
        ("r[0-1]n[1, 3]:2", [("r0n1", 2), ("r0n3", 2), ("r1n1", 2), ("r1n3", 2)]),
    ],
)
def test_forms(text, expected):
    assert slots(text) == expected


def test_user_and_port():
    first, second = hostfile.parse(["ml@a:2 port=2222", "b username=x"], "hostfile")
    assert (first.user, first.name, first.port, first.slots, second.user) == ("ml", "a", 2222, 2, "x")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"", "cp1252"), (b"", "utf-16"),
     (codecs.BOM_UTF16_BE, "utf-16-be")],
)  # fmt: skip
def test_any_way_of_saving_gives_the_same_hosts(tmp_path, mark, encoding, newline):
    (tmp_path / "h").write_bytes(mark + newline.join(["a slots=2", "# café", "", "b slots=1"]).encode(encoding))
    assert [(host.name, host.slots) for host in hostfile.load(str(tmp_path / "h"))] == [("a", 2), ("b", 1)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a slot=2", "Did you mean slots"),
        ("a gpus=2", "not gpus="),
        ("a slots=two", "whole number"),
        ("a slots=4x", "whole number"),
        ("a slots=-1", "whole number"),
        ("a slots", "one host to a line"),
        ("a slots 4", "one host to a line"),
        ("a,4", "host name"),
        ("a:2 slots=3", "one count"),
        ("a:22222", "slots to be"),
        ("a port=70000", "port to be"),
        ("-oProxyCommand", "cannot start with -"),
        ("-l@a", "user name"),
        ("a;b", "host name"),
        ("$(id)", "host name"),
        ("a[2-1]", "rising"),
        ("a[1-2", "in pairs"),
        ("ok slots=1", "second"),
        ("a[0-99999999999]", "65,536"),
        ("a[0-999]b[0-999]", "65,536"),
        ("a[1-65536]", "65,536"),
    ],
)
def test_a_bad_line_is_named_with_what_was_expected(line, expected):
    with pytest.raises(LaunchError, match=f"hostfile, line 3: .*expected .*{expected}"):
        slots(f"ok slots=2\n\n{line}")


def test_inline_lists_and_missing_files(tmp_path):
    assert [(h.name, h.slots) for h in hostfile.load("n[1-2]:8,gpu9:4")] == [("n1", 8), ("n2", 8), ("gpu9", 4)]
    for source, message in (("node1", "no hostfile node1"), ("a/b,c", "no hostfile"), (str(tmp_path), "directory")):
        with pytest.raises(LaunchError, match=message):
            hostfile.load(source)
    with pytest.raises(LaunchError, match="larger than 16 MiB"):
        hostfile.load("/dev/zero")
    with pytest.raises(LaunchError, match="names no host"):
        hostfile.load("/dev/null")


PIECES = [
    "a",
    "n1",
    " ",
    "\n",
    ":",
    "=",
    "slots",
    "port",
    "[",
    "]",
    "-",
    ",",
    "@",
    "1",
    "09",
    "#",
    "/*",
    "*/",
    "²",
    "::",
]


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.text() | st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_gives_safe_hosts_or_a_clear_error(text):
    try:
        found = hostfile.parse(text.split("\n"), "hostfile")
    except LaunchError as error:
        assert str(error).startswith("hostfile")
        assert "invalid literal" not in str(error)
    else:
        assert len({host.label for host in found}) == len(found) > 0
        assert not any(host.name.startswith("-") or " " in host.name or host.slots == 0 for host in found)


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        ("n3@n1:0,2", None, {"n1": (0, 2), "n3": ()}),
        ("n[1-2]", None, {"n1": (), "n2": ()}),
        ("N1,n2:1-2", None, {"n1": (), "n2": (1, 2)}),
        ("n1:1@n1", None, {"n1": (1,)}),
        (None, "n1:0@n2", {"n1": (1, 2, 3), "n3": ()}),
        (None, "n1:0,1,2,3", {"n2": (), "n3": ()}),
        ("n[1-2]", "n[2-3]", {"n1": ()}),
    ],
)
def test_selection(include, exclude, expected):
    chosen = selection.select(hostfile.load("n[1-3]:4"), include, exclude)
    assert [(host.name, host.devices) for host in chosen] == list(expected.items())


@pytest.mark.parametrize(
    ("include", "exclude", "message"),
    [
        ("n9", None, "not one of the hosts"),
        ("n1:4", None, "no slot 4"),
        ("n1:x", None, "expected"),
        (None, "n[1-3]", "no host"),
    ],
)
def test_bad_selection(include, exclude, message):
    with pytest.raises(LaunchError, match=message):
        selection.select(hostfile.load("n[1-3]:4"), include, exclude)
