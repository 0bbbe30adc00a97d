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
