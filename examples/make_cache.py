"""Tokenize a text into a cache that every rank memory-maps. Run it with `--prepare`, and name its folder with
`--prepare-dir`."""

import argparse
import json
import os
import re
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="default: Python's language reference, which every Python has")
parser.add_argument("--vocabulary", type=int, default=512)
options = parser.parse_args()

text = options.text.read_text(errors="replace") if options.text else "\n".join(topics.values())
words = re.findall(r"\w+|[^\w\s]", text.lower())
vocabulary = ["<unknown>", *(word for word, _ in Counter(words).most_common(options.vocabulary - 1))]
ids = {word: number for number, word in enumerate(vocabulary)}

cache = Path(os.environ["LAUNCH_PREPARE_DIR"])
np.array([ids.get(word, 0) for word in words], dtype=np.int32).tofile(cache / "tokens.bin")
(cache / "vocabulary.json").write_text(json.dumps(vocabulary))
print(f"wrote {len(words):,} tokens to {cache}")
