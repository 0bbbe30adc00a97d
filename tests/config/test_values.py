"""Option values and environment files."""

import pytest

import launcher
from launcher.config import parsers, variables


def test_sizes_and_durations():
    assert [parsers.size(each) for each in ("512M", "8G", "8GiB", "1.5k", 7)] == [512 << 20, 8 << 30, 8 << 30, 1536, 7]
    assert [parsers.duration(each) for each in ("90", "90s", "10m", "2h", "1h30m", 0.5)] == [
        90,
        90,
        600,
        7200,
        5400,
        0.5,
    ]


def test_env_files(tmp_path):
    text = '\ufeff# c\r\n\r\nexport A = 1 # note\r\nB=\'x # y\'\r\nC="q\\"$D"\r\nD=a=b#c\r\nE=\r\n'
    (tmp_path / "env").write_text(text, encoding="utf-16-le")
    found = {each.name: each.value for each in variables.from_file(str(tmp_path / "env"))}
    assert found == {"A": "1", "B": "x # y", "C": 'q"$D', "D": "a=b#c", "E": ""}
    for bad in ("hush", "A='hush"):
        (tmp_path / "env").write_text(f"OK=1\n{bad}")
        with pytest.raises(launcher.LaunchError, match="line 2") as caught:
            variables.from_file(str(tmp_path / "env"))
        assert "hush" not in str(caught.value)


def test_a_large_value_in_utf_8_is_read_as_it_is(tmp_path):
    value = "é" * 6_000_000
    (tmp_path / "env").write_text(f"A={value}", encoding="utf-8")
    [setting] = variables.from_file(str(tmp_path / "env"))
    assert set(setting.value) == {"é"}
    assert len(setting.value) == len(value)


@pytest.mark.parametrize("line", ["A=hushé", "A='hush # é'"])
def test_a_value_in_windows_1252_is_refused_and_not_shown(tmp_path, line):
    (tmp_path / "env").write_text(f"OK=1 # café\n{line}", encoding="cp1252")
    with pytest.raises(launcher.LaunchError, match="line 2") as caught:
        variables.from_file(str(tmp_path / "env"))
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        (lambda: "A=" + "é" * 7_500_000, "the variable A has 14.3 MiB, and Linux takes 128 KiB"),
        (lambda: "".join(f"A{number}={'é' * 500}\n" for number in range(15_000)), "and the limit is 2 MiB"),
    ],
    ids=["one", "many"],
)
def test_more_variables_than_a_process_can_have_are_refused(here, text, refusal):
    (here / "big.env").write_text(text(), encoding="utf-8")
    assert refusal in here.command("--env-file", "big.env", here.script(""), status=2).err
