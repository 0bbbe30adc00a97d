"""Why one process failed: from its exception, its signal, its last output, and what was measured as it died."""

from __future__ import annotations

import json
import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from ..node.wire.evidence import Evidence
from ..text.words import show_size, signal_name
from . import kinds, rules, stacks, tracebacks
from .kinds import Kind
from .rules import Rule
from .tracebacks import Chain

_BLAME_ORDER = (rules.OWN, rules.DOUBTFUL, rules.TIMED_OUT, rules.PEER_GONE)
_FULL = 1 << 20  # free bytes below which a file system counts as full
_BY_SIGNAL: dict[int, Kind] = {
    signal.SIGBUS: kinds.SIGBUS,
    signal.SIGKILL: kinds.HOST_OOM,
    signal.SIGILL: kinds.ILLEGAL_INSTRUCTION,
    signal.SIGSEGV: kinds.NATIVE_CRASH,
    signal.SIGABRT: kinds.NATIVE_CRASH,
    signal.SIGFPE: kinds.NATIVE_CRASH,
}
_SIGNAL_WORDS = {
    "bus error": 7, "killed": 9, "segmentation fault": 11, "illegal instruction": 4, "aborted": 6,
    "floating point exception": 8, "floating-point exception": 8, "terminated": 15,
}  # fmt: skip
_CHILD_DIED = re.compile(
    r"(?i)(?:status|code|returned|exited with)[ :=(]{1,4}(-(?:4|6|7|8|9|11)|13[24-79])\b"
    r"|(?:signal|died with|exit codes of the workers are)[ :<{]{1,3}(?:Signals\.)?(SIG[A-Z]{3,4}\b|\d{1,2}\b)"
    rf"|killed by signal: ({'|'.join(_SIGNAL_WORDS)})"
)
HARMLESS = re.compile(
    r"(?i)^\[?[WIV] ?\d{3,8} |^\[W |^warn|\bwarning\b|\w+warning:|nccl info|\binfo\b|\bdebug\b|retry|recover|skipping"
    r"|falling back|fall back|\bcaught\b(?! (collective|signal))|ignor(ed|ing)|reducing|continuing"
)
HINT = re.compile(r"NCCL WARN (?!Failed to open libib)|\] Assertion|Xid|Unexpected bus error")
_PROGRESS = re.compile(r"(?i)\b(step|epoch|iter|iteration|loss|batch)\b.{0,12}\d|\dit/s|\ds/it")
_COMPLETE = re.compile(r"(?i)(training|run|job) (is )?(complete|finished|done)|^(done|finished)\b|'train_runtime'")
_FATAL = re.compile(
    r"(?i)error|^\[?[EF] ?\d{3,8} |^\[[EF] |what\(\):|fatal|failed|fault|abort|terminate called|watchdog|xid"
    r"|errno|no module named|no space left|illegal instruction|out of memory|corrupt|\(\): invalid"
)
_LOGGING_FRAME = re.compile(
    r"google::|absl::|c10::(Error|detail)|\b_?Py|__libc|_start\b|\(unknown\)|<unknown|abort|raise"
)


class Cause(NamedTuple):
    """`what` happened to the process and `why`, as the two halves of a sentence."""

    kind: Kind
    what: str
    why: str = ""
    blame: str = rules.OWN
    measured: bool = False
    at: str | None = None
    evidence: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    traceback: str | None = None
    signal: int | None = None

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for ranks that failed the same way."""
        return self.kind, self.what, self.at if self.signal is None else None

    @property
    def is_victim(self) -> bool:
        return self.blame in (rules.PEER_GONE, rules.TIMED_OUT)


def shorten(text: str, most: int = 200) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def signal_of(returncode: int | None) -> int | None:
    """A shell reports its child's signal as 128 plus the number."""
    if returncode is not None and returncode < 0:
        return -returncode
    return returncode - 128 if returncode and returncode - 128 in _BY_SIGNAL else None


def signal_named(word: str) -> int | None:
    if word.lstrip("-").isdigit():
        return abs(int(word)) % 128 or None
    return _SIGNAL_WORDS.get(word.lower()) or getattr(signal.Signals.__members__.get(word.upper()), "value", None)


def diagnose(returncode: int | None, evidence: Evidence, host: str) -> Cause:
    """`returncode` is None for a process that has raised and not yet exited."""
    number = signal_of(returncode)
    stderr, stdout = (list(map(tracebacks.clean, text.split("\n"))) for text in (evidence.stderr, evidence.stdout))
    hints = [line for line in stdout[-40:] + stderr[-200:] if HINT.search(line)]
    for text in (evidence.exception, "" if number else _recorded(evidence.record)):
        if chain := _exact(text):
            return from_chain(chain, text, hints, evidence, host)
    if returncode is None:
        return Cause(
            kinds.PYTHON_EXCEPTION, kinds.PYTHON_EXCEPTION.wording, measured=True, traceback=evidence.exception
        )
    if number:
        return from_signal(number, returncode, stderr, evidence, host)
    what, leaving = f"{kinds.EXIT_CODE.wording} {returncode}", _exact(evidence.exit_traceback)
    if leaving and len(leaving.links) > 1:  # it caught an exception, and left from the handler
        caught = leaving._replace(links=leaving.links[:-1])
        if caught.root().short_name not in ("ArgumentError", "SystemExit"):
            return from_chain(caught, evidence.exit_traceback, hints, evidence, host)
    if evidence.lines_after < 3 and (cause := from_output(stderr, hints, evidence, host, at_once=bool(leaving))):
        return cause._replace(measured=cause.measured and not evidence.shimmed)
    last = [line.strip() for line in (stdout if evidence.lines_after else stderr) if line.strip()][-3:]
    own_frame = leaving and tracebacks.place(leaving.links[-1].frames)
    cause = Cause(kinds.EXIT_CODE, what, measured=True, at=str(own_frame) if own_frame else None)
    return cause._replace(evidence=tuple(f"it last printed: {shorten(line)}" for line in last[-1:]))


def _exact(text: str) -> Chain | None:
    chains = tracebacks.parse([tracebacks.clean(line) for line in text.split("\n")], exact=True) if text else []
    return chains[-1] if chains else None


def _recorded(text: str) -> str:
    """Return the traceback in a file from torch's @record."""
    try:
        message = json.loads(text)["message"]
        return message if isinstance(message, str) else str(message["extraInfo"]["py_callstack"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return ""


def _as_kind(cause: Cause, kind: Kind, *evidence: str, measured: bool = True) -> Cause:
    return cause._replace(
        kind=kind, why=kind.wording, measured=measured, evidence=(*cause.evidence, *evidence), advice=tuple(kind.advice)
    )


def _ruled(cause: Cause, rule: Rule, *evidence: str) -> Cause:
    cause = _as_kind(cause, rule.kind, *evidence, measured=rule.certain)
    return cause._replace(why=rule.wording or cause.why, blame=rule.blame)


def from_chain(
    chain: Chain, text: str, hints: list[str], evidence: Evidence, host: str, further: Sequence[str] = ()
) -> Cause:
    root = chain.root()
    outward = chain.links[chain.links.index(root) :]
    frames = [frame for link in reversed(outward) for frame in link.frames]
    own_frame = tracebacks.place(frames)
    root.name = "ImportError" if root.name == "runpy._Error" else root.name  # from python -m
    said = shorten(f"{root.short_name}: {root.message}" if root.message else root.short_name)
    cause = Cause(kinds.PYTHON_EXCEPTION, f"raised {root.short_name}", shorten(root.message), measured=True)
    cause = cause._replace(at=own_frame and str(own_frame), traceback=text.strip("\n"))
    if "once_per_machine: " not in root.message and (died := _CHILD_DIED.search("\n".join(root.lines[:3]))):
        number = signal_named(died[1] or died[2] or died[3])
        if number in _BY_SIGNAL:
            what = f"had a child process killed by {signal_name(number or 0)}"
            return _explain_signal(cause._replace(what=what, evidence=(said,)), number or 0, hints, evidence, host)
    found = None
    for link in outward:
        file = link.frames[-1].file if link.frames else ""
        found = found or rules.match(f"{file}\n{link.name}: " + "\n".join(link.lines[:12]))
    if found and found[0].kind == kinds.NATIVE_CRASH:
        found = None  # a message that merely quotes a failed check
    vague = "exited unexpectedly" in root.message or re.search(r"CU(BLAS|DNN)_STATUS|CUDA error", root.message)
    if found and found[0].kind == kinds.NCCL_ERROR:
        found = rules.match("\n".join([*hints[-8:], *further])) or found
    elif vague and (hinted := rules.match("\n".join(hints[-8:]))):
        # After a failed assertion, cuBLAS reports any error at all.
        found = hinted if not found or hinted[0].kind == kinds.DEVICE_SIDE_ASSERT else found
    if found:
        rule, line = found
        extra = [] if root.message[:60] in line else [shorten(line)]
        return _with_figures(_ruled(cause, rule, said, *extra), evidence, host)
    inner = root.frames[-1] if root.frames else None
    if inner and "torch/distributed/" in inner.file and root.short_name.startswith(("Runtime", "Dist", "Connection")):
        return cause._replace(blame=rules.DOUBTFUL)
    if re.search(r"unexpected keyword argument|module '[\w.]+' has no attribute", root.message):
        torch = f" (torch is {evidence.torch})" if evidence.torch else ""
        return cause._replace(advice=(f"The code may be written for another version of that library{torch}.",))
    return cause


def from_signal(number: int, returncode: int, lines: list[str], evidence: Evidence, host: str) -> Cause:
    cause = Cause(kinds.KILLED, f"was killed by {signal_name(number)} (exit status {returncode})", signal=number)
    dump = evidence.crash or "\n".join(lines).partition("Fatal Python error")[2]
    stack = stacks.parse(dump, thread="Current thread")
    stack = stack._replace(frames=tuple(frame for frame in stack.frames if not frame.is_shims))
    # With any other signal, a dump is that of a child that crashed earlier.
    if number in _BY_SIGNAL and number != signal.SIGKILL and (own_frame := tracebacks.place(stack.frames)):
        cause = cause._replace(at=str(own_frame), traceback=stacks.as_traceback(stack))
    return _explain_signal(cause, number, lines, evidence, host)


def _explain_signal(cause: Cause, number: int, lines: list[str], evidence: Evidence, host: str) -> Cause:
    if number == signal.SIGBUS:
        return _explain_sigbus(cause, lines, evidence, host)
    if number == signal.SIGKILL:
        return _explain_sigkill(cause, evidence, host)
    kind = _BY_SIGNAL.get(number)
    if kind is None:
        unhandled = f"It has no handler for {signal_name(number)}: install one with signal.signal()."
        cause = _as_kind(cause, kinds.KILLED)
        return cause._replace(advice=(unhandled,)) if number in (signal.SIGUSR1, signal.SIGUSR2) else cause
    if number == signal.SIGABRT:
        own = [line for line in lines if not tracebacks.frame_of(line) and "Fatal Python" not in line][-120:]
        if found := _fatal_line(own[_last_progress(own) :]):
            return _ruled(cause, found[0], *found[1])
    return _as_kind(cause, kind)


def _explain_sigbus(cause: Cause, lines: list[str], evidence: Evidence, host: str) -> Cause:
    files = {found.state: found for found in reversed(evidence.files)}
    changed, shm = kinds.SIGBUS_MAPPED_FILE, evidence.shm
    if found := files.get("shrank"):
        sizes = f"{show_size(found.size)}, with {show_size(found.mapped)} of it mapped"
        return _as_kind(cause, changed, f"{found.path} on {host} had shrunk to {sizes}")
    if found := files.get("stale"):
        return _as_kind(cause, changed, f"{found.path} was replaced on the file server while {host} had it mapped")
    if shm and shm.free < _FULL and shm.when != "unmapped":
        return _with_figures(_as_kind(cause, kinds.SHM_FULL), evidence, host)
    if found := files.get("no-space"):
        return _as_kind(cause, kinds.DISK_FULL, f"the disk under the mapped file {found.path} had no space")
    if found := files.get("rewritten") or files.get("replaced"):
        return _as_kind(cause, changed, f"{found.path} was {found.state} while {host} had it mapped", measured=False)
    # torch prints this guess for every bus error in a worker, so a look at the moment of death outranks it.
    guessed = "DataLoader" in "".join(cause.evidence) or any("insufficient shared memory" in line for line in lines)
    if guessed and not (shm and shm.when in ("crash", "unmapped")):
        return _with_figures(_as_kind(cause, kinds.SHM_FULL, measured=False), evidence, host)
    return _with_figures(_as_kind(cause, kinds.SIGBUS, measured=False), evidence, host)


def _explain_sigkill(cause: Cause, evidence: Evidence, host: str) -> Cause:
    oom = evidence.oom
    peak = [f"its peak memory was {show_size(evidence.peak)}"] if evidence.peak and cause.signal else []
    if oom is None:
        return _as_kind(cause, kinds.HOST_OOM, "SIGKILL is how the OOM killer acts", *peak, measured=False)
    if not oom.counter:
        return _as_kind(cause, kinds.KILLED, f"the OOM killer did not act on {host}", *peak)
    limit = f", whose limit is {show_size(oom.limit)}" if oom.limit and oom.counter == "cgroup" else ""
    where = f"the job's cgroup{limit}" if oom.counter == "cgroup" else "the kernel's count"
    return _as_kind(cause, kinds.HOST_OOM, f"the OOM killer acted on {host}, by {where}", *peak)


def _with_figures(cause: Cause, evidence: Evidence, host: str) -> Cause:
    shm = evidence.shm
    if not shm or cause.kind not in (kinds.SHM_FULL, kinds.SIGBUS):
        return cause
    when = {"exit": "just afterwards", "before": "shortly before"}.get(shm.when, "at the moment of the crash")
    figures = f"/dev/shm on {host} had {show_size(shm.free)} of {show_size(shm.size)} free {when}"
    return cause._replace(evidence=(*cause.evidence, figures))


def from_output(
    lines: list[str], hints: list[str], evidence: Evidence, host: str, at_once: bool = False, outlived: bool = False
) -> Cause | None:
    """Find the error that ended some output.

    One that the program went on after counts only if `outlived`. With `at_once`, it must be in the last few lines.
    """
    start = 0 if outlived else _last_progress(lines)
    if at_once:
        start = max([start, *[number for number, line in enumerate(lines) if line.strip()][-5:-4]])
    chains = [chain for chain in tracebacks.parse(lines) if chain.span[1] >= start]
    noise = {chain.span[1] for chain in chains if chain.is_noise}
    causes = []
    for chain in [chain for chain in chains if not chain.is_noise][-1 if outlived else 0 :]:
        first, last = chain.span
        # Another rank's line may have cut NCCL's "Last error" off from its message.
        further = [line for line in lines[last + 1 : last + 13] if not (line.startswith(" ") or HARMLESS.search(line))]
        causes.append(from_chain(chain, "\n".join(lines[first : last + 1]), hints, evidence, host, further))
        if causes[-1].blame == rules.OWN:
            return causes[-1]
    found = _fatal_line([line for number, line in enumerate(lines) if number >= start and number not in noise])
    if found and not (causes and found[0].blame == rules.DOUBTFUL):
        causes.append(_ruled(Cause(kinds.EXIT_CODE, "failed"), found[0], *found[1]))
    return min(causes, key=lambda cause: _BLAME_ORDER.index(cause.blame), default=None)


def _last_progress(lines: list[str]) -> int:
    """Return the point before which errors were survived: three steps followed, or the job's end."""
    steps = 0
    for number in reversed(range(len(lines))):
        line = lines[number]
        if not line.startswith(" ") and not _FATAL.search(line):
            steps += 3 if _COMPLETE.search(line) else bool(_PROGRESS.search(line))
            if steps >= 3:
                return number
    return 0


def _fatal_line(lines: list[str]) -> tuple[Rule, list[str]] | None:
    """Find the most telling error outside any traceback, with the native frames under it."""
    found = []
    for line, number in {line: number for number, line in reversed(list(enumerate(lines)))}.items():
        sign = _FATAL.search(line)
        if not sign or HARMLESS.search(line[:200]) or HINT.search(line) or line[:4].isspace():
            continue
        quoted = len(re.findall(r"(?<!\w)['\"]|['\"](?!\w)", line[: sign.start()])) % 2
        if not quoted and (match := rules.match(line)):
            rule = match[0]
            vague = rule.blame != rules.OWN or "terminate called" in line  # which also ends every time-out
            found.append((vague, rules.RULES.index(rule), number))
    if not found:
        return None
    vague, index, number = min(found)
    rule, after = rules.RULES[index], lines[number + 1 : number + 40]
    rule = rule._replace(blame=rules.DOUBTFUL) if vague and rule.blame == rules.OWN else rule
    frames = [m[1] for each in after if (m := re.match(r"\s*(?:@\s+0x\w+|frame #\d+:)\s+(.+)", each))]
    detail = [shorten(each.strip()) for each in after[:1] if "what():" in each]
    if rule.kind == kinds.NATIVE_CRASH:
        detail += [f"in {shorten(frame, 100)}" for frame in frames if not _LOGGING_FRAME.search(frame)][:3]
    return rule, [shorten(lines[number].strip()), *detail]
