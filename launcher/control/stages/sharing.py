"""The controller's check, for `--grow`, that the hosts share their working folder.

A host that joins a running job has to resume from a checkpoint that other hosts wrote, so the user is warned if it
might not see one. The check is an experiment: the first host leaves a file whose name holds a nonce, a word that is
used only once, and the others look for it. `node/prepare/nonces.py` is the agents' side.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...node.wire import from_agent, to_agent
from ...node.wire.records import Word
from ...text.ranges import fold
from ..exchange import Exchange, Resumable
from ..roster import Node
from .checking import ANSWER_TIMEOUT


def warn_unless_shared(exchange: Exchange, others: Sequence[Node], nonce: Word) -> Resumable[None]:
    """Warn of those among `others` whose working folder is not that of the job's first host."""
    first = exchange.roster.active[0]
    try:
        yield from exchange.ask(
            {first: to_agent.LeaveNonce(nonce, 0, in_cwd=True)}, from_agent.NonceLeft, ANSWER_TIMEOUT
        )
        questions = dict.fromkeys([first, *others], to_agent.FindNonce(nonce, in_cwd=True))
        seen = yield from exchange.ask(questions, from_agent.NonceFound, ANSWER_TIMEOUT)
    finally:
        exchange.send(first, to_agent.RemoveNonce())
    # An answer's `first` is the lowest index among the files that the host sees, or -1 if it sees none.
    apart = [node.label for node in others if node in seen and seen[node].first < 0]
    # If the first host could not leave its file, no checkpoint can be saved there either.
    if apart and first in seen and seen[first].first == 0:
        exchange.say(
            f"{fold(apart)}: the working folder is not shared with {first.label}. A host that joins the job will not"
            " find a checkpoint that is saved there: keep checkpoints where all hosts see them.",
            warning=True,
        )
