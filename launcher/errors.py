"""The exceptions that the library raises. The command line prints a `LaunchError` as a message, without a traceback."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .results import Result, Verdict


class LaunchError(Exception):
    """Anything that the launcher raises. The message names the cause and the fix.

    `options` names the options that the error is about, as keywords such as "prepare_dir". It is None where that is
    not known. The command line uses it to say that one of them came from pyproject.toml.
    """

    def __init__(self, *args: object, options: tuple[str, ...] | None = None) -> None:
        super().__init__(*args)
        self.options = options


class JobFailed(LaunchError):
    """The job ran, or tried to, and failed."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        assert result.verdict
        self.result = result
        self.verdict: Verdict = result.verdict

    def __str__(self) -> str:
        return self.verdict.summary


class RemoteError(LaunchError):
    """Stands for an exception that was raised in a rank. Its message is that rank's traceback."""
