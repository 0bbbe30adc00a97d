"""The verdict for an exception in launch's own code."""

from __future__ import annotations

from ..results import Verdict


def describe(error: Exception) -> str:
    import traceback

    return "".join(traceback.format_exception(error))


def verdict(traceback: str, stage: str | None, host: str | None = None) -> Verdict:
    lines = traceback.strip().splitlines() or [""]
    error = next((line for line in reversed(lines) if not line.startswith(" ")), "")[:200]
    return Verdict(
        "launcher-error", f"launch itself failed{f' on {host}' if host else ''}, not your job: {error}", stage, host,
        hosts=[host] if host else [], measured=True, traceback=traceback.strip(), exit_code=125,
        advice=["Start the job again, and send launch's maintainers the report, which has the traceback."],
    )  # fmt: skip
