"""The life of a host within a job: its states, and every transition between them.

    IDLE --call--> CALLED --pass checks--> CHECKED <--prepare, need again--> PREPARED
                      |                     ^   |                               |
    HANDED_OVER ------|--------call---------'   '-------> LEAVING <-------------'
                      |                                      |
                      '------------> GONE <------------------'     (from every state that has a link)

A host that is GONE becomes IDLE again when --grow calls it back. Beside its state, a host may have a *problem*, which
says why the job cannot use it. That is not a state: a host with a problem may still have ranks to stop.
"""

from __future__ import annotations

import enum


class HostState(enum.Enum):
    IDLE = enum.auto()  # no link has been asked for, as with a spare that was never needed
    HANDED_OVER = enum.auto()  # no link yet either, but the machine that launched a detached job has checked it
    CALLED = enum.auto()  # it is being connected to, or its agent's facts have not been judged yet
    CHECKED = enum.auto()  # its agent's facts have been judged
    PREPARED = enum.auto()  # it has seen the preprocessing finished
    LEAVING = enum.auto()  # it is ending its ranks by itself, and can still be heard
    GONE = enum.auto()  # its link is closed


class HostEvent(enum.Enum):
    CALL = enum.auto()
    FINISH_CHECKS = enum.auto()
    FINISH_PREPARING = enum.auto()
    NEED_PREPARING = enum.auto()  # it has to be prepared again, before another attempt
    START_LEAVING = enum.auto()
    DISMISS = enum.auto()


_S, _E = HostState, HostEvent
WITH_A_LINK = frozenset({_S.CALLED, _S.CHECKED, _S.PREPARED, _S.LEAVING})
# A host can be lost at any moment, so a stage may finish with one that has left. That changes nothing.
_STAYS_AWAY = {_S.LEAVING: _S.LEAVING, _S.GONE: _S.GONE}
_TRANSITIONS: dict[HostEvent, dict[HostState, HostState]] = {
    _E.CALL: {_S.IDLE: _S.CALLED, _S.HANDED_OVER: _S.CHECKED},
    _E.FINISH_CHECKS: {_S.CALLED: _S.CHECKED, **_STAYS_AWAY},
    _E.FINISH_PREPARING: {_S.CHECKED: _S.PREPARED, _S.PREPARED: _S.PREPARED, **_STAYS_AWAY},
    _E.NEED_PREPARING: {_S.PREPARED: _S.CHECKED, _S.CHECKED: _S.CHECKED, **_STAYS_AWAY},
    _E.START_LEAVING: dict.fromkeys((_S.CHECKED, _S.PREPARED, _S.LEAVING), _S.LEAVING),
    _E.DISMISS: dict.fromkeys(WITH_A_LINK, _S.GONE),
}


def after(state: HostState, event: HostEvent) -> HostState:
    """Return the next state. An event that cannot happen in this one is a fault of launch's own."""
    if state not in _TRANSITIONS[event]:
        raise AssertionError(f"{event.name} cannot happen to a host that is {state.name}")
    return _TRANSITIONS[event][state]


class Checkup(enum.Enum):
    """A test that a checked host may be due for. Each comes due again at its own times."""

    HEALTH = enum.auto()  # a look at its GPUs and network ports, before each attempt
    DEEP_CHECK = enum.auto()  # --deep-check, at first and after a failure that hardware may have caused
    SHARED_FOLDER = enum.auto()  # whether it shares the first host's working folder, once, with --grow
