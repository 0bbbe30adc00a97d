"""Masking the texts of a page, which is meant to be sent on, more strictly than launch's own files are masked.

A script may print or hold secrets that the job did not know as such. So whatever looks like one is hidden, at the price
of the odd checksum.
"""

from __future__ import annotations

import os
import re

from ..archive import invocation
from ..config.repeating import value_check
from ..text import secrets
from ..text.ansi import printable

_BASE64_LINE = r"(?<![\w/.-])(?!/)[A-Za-z0-9+/]{60,}={0,2}"  # as in the body of a private key
_LONG_WORD = r"[A-Za-z0-9]{24,}"
_WORD = r"""[^\s"'`,;=()\[\]{}<>]{6,}"""


class PageMask:
    def __init__(self, run_id: str) -> None:
        self._exported = secrets.Secrets(environ=os.environ)
        command = invocation.read(run_id)
        # Of a value of --env that may be a secret, a run keeps only a check by which it is known again.
        self._withheld = [each for each in (command.variables if command else ()) if each.value is None and each.check]

    def text(self, text: str) -> str:
        return "\n".join(self._line(printable(line.expandtabs(4))) for line in text.split("\n"))

    def _line(self, line: str) -> str:
        line = self._exported.mask(secrets.masked_by_its_looks(line))
        for pattern in (_BASE64_LINE, _LONG_WORD):
            line = re.sub(pattern, lambda found: secrets.MASK if _looks_random(found[0]) else found[0], line)
        return re.sub(_WORD, self._by_its_check, line) if self._withheld else line

    def _by_its_check(self, found: re.Match[str]) -> str:
        for word in (found[0], found[0].rstrip(".:")):
            for variable in self._withheld:
                if value_check(variable.name, word) == variable.check:
                    return f"${{{variable.name}}}{found[0][len(word) :]}"
        return found[0]


def _looks_random(word: str) -> bool:
    """Tell a key from a long name such as Wav2Vec2ForSequenceClassification, or from a long number."""
    return len(re.findall(r"\d[A-Za-z]", word)) >= 3
