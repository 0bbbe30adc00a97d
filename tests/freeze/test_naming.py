"""Which files count as settings, and which as outputs or data."""

import pytest

from launcher.node.freeze import naming, selection
from launcher.node.wire.frozen import ANY_JSON, CODE, LIKELY_SETTINGS, MAYBE_OUTPUT, SETTINGS, UNSERVED

DOUBTS = {
    "hparams.json": SETTINGS, "train_config.json": SETTINGS, "ds.json": SETTINGS, "llama.yaml": LIKELY_SETTINGS,
    "cursor.json": ANY_JSON, "train.json": MAYBE_OUTPUT, "best_params.json": MAYBE_OUTPUT, "run.sh": UNSERVED,
    "conf/checkpoint/last.yaml": SETTINGS, "conf/data/c4.yaml": SETTINGS, "mine/db/a.yaml": SETTINGS,
    "data/loader.py": CODE, "data/info.yaml": MAYBE_OUTPUT, "checkpoint/__init__.py": CODE, "rows.json": MAYBE_OUTPUT,
    "given.json": MAYBE_OUTPUT, "args.txt": SETTINGS, "out/config.json": MAYBE_OUTPUT, "metrics/f1.py": CODE,
    # These are not even listed.
    "wandb/run-1/files/code/train.py": None, "outputs/a/.hydra/config.yaml": None, "exp/config.json": None,
    "exp/model.safetensors": None, "llama-7b/args.yaml": None, "env/pyvenv.cfg": None, "env/lib/a.py": None,
    "dataset/a.json": None, "out/generated.py": None, ".env": None, "notes.txt": None,
}  # fmt: skip
WORDS = "--deepspeed ds.json --config-dir=mine --output_dir llama-7b data=given.json @args.txt --config out/config.json"


def test_each_file_has_its_doubt(tmp_path):
    for name in DOUBTS:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("[1]" if name == "rows.json" else "{}")
    found = selection.Selection(str(tmp_path), naming.named_in(WORDS.split(), str(tmp_path)))
    found.add_root(str(tmp_path), selection.NoRules())
    found.add_named_files()
    doubts = {path.removeprefix(f"{tmp_path}/"): file.doubt for path, file in found.listing.files.items()}
    assert doubts == {name: doubt for name, doubt in DOUBTS.items() if doubt is not None}


def test_nothing_is_taken_of_a_folder_that_is_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MOST_FILES", 3)
    for number in range(5):
        (tmp_path / f"m{number}.py").touch()
    found = selection.Selection(str(tmp_path), naming.named_in([], str(tmp_path)))
    with pytest.raises(selection.TooLarge, match="over 3 files"):
        found.add_root(str(tmp_path), selection.NoRules())
    assert found.listing.files == {}
