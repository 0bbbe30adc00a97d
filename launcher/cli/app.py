"""The typer application, which defines the commands that look at or steer a run, and shell completion for all.

Each command here only declares its arguments, and its docstring is its --help. The commands that start a job are parsed
by flags.py and never run through typer. They are registered here as empty functions, for completion alone.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from ..config.job import Option, flag
from . import diffing, explaining, following, jobs, profiling, reporting
from . import fetch as fetch_command
from . import top as top_command
from .help import JOB_COMMANDS

app = typer.Typer(
    rich_markup_mode=None, pretty_exceptions_enable=False, context_settings={"help_option_names": ["--help", "-h"]}
)


def _signature(tables: tuple[Mapping[str, Option], ...], script: bool) -> inspect.Signature:
    """Build a function signature from which typer reads these options. With `script`, it takes further words too."""
    parameters, taken = [], set()
    if script:
        argument = typer.Argument(None)
        parameters.append(
            inspect.Parameter("words", inspect.Parameter.KEYWORD_ONLY, default=argument, annotation=list[str])
        )
    for number, table in enumerate(tables):
        for name, option in table.items():
            spellings = [each for each in (flag(name), *option.aliases) if each not in taken]
            taken.update(spellings)
            if flag(name) in spellings:
                kind = str if option.metavar else bool
                default = typer.Option(
                    None if option.metavar else False, *spellings, metavar=option.metavar or " ",
                    help=option.help,
                )  # fmt: skip
                key = f"{name}_{number}"
                parameters.append(
                    inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
                )
    return inspect.Signature(parameters)


def _add_completion(
    register: Callable[..., Any], tables: tuple[Mapping[str, Option], ...], script: bool = True
) -> None:
    """Register an empty command with options that `flags.read` parses, so that the shell can complete them."""

    def declared(**_: object) -> None:
        pass

    signature = _signature(tables, script)
    declared.__signature__ = signature  # type: ignore[attr-defined]
    declared.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    register(declared)


_VERSION = {"version": Option("Options", "", bool, "Show the version and exit.")}
_add_completion(app.callback(), (_VERSION, *JOB_COMMANDS["run"].own), script=False)
for _name, _command in JOB_COMMANDS.items():
    _add_completion(app.command(_name, help=_command.about), (*_command.own, *_command.also), "..." in _command.usage)

Run = Annotated[
    str | None, typer.Argument(metavar="[RUN]", help="Its name, its scheduler's job id, or its id or either part.")
]


@app.command()
def explain(
    files: Annotated[
        list[str] | None,
        typer.Argument(help="A run, logs, dumps or a report; - is stdin. Default: the last finished run."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON, or null.")] = False,
) -> None:
    """Give the verdict for a run, a saved log or report, or the dumps of torch's flight recorder."""
    explaining.explain(files or [], as_json)


@app.command()
def ps(
    everything: Annotated[bool, typer.Option("--all", "-a", help="Past runs too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """List your running jobs."""
    jobs.ps(everything, as_json)


@app.command()
def logs(
    run: Run = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    rank: Annotated[int | None, typer.Option(metavar="N", min=0, help="Only this rank's lines.")] = None,
    tail: Annotated[int | None, typer.Option(metavar="N", min=0, help="Only the last N lines.")] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", "-t", help="Put its time on each line.")] = False,
) -> None:
    """Show a run's output."""
    raise typer.Exit(following.logs(run, follow, rank, tail, timestamps))


@app.command()
def attach(run: Run = None) -> None:
    """Follow a run to its verdict, and exit with its status. Ctrl-C only detaches."""
    raise typer.Exit(following.attach(run))


@app.command()
def fetch(
    words: Annotated[list[str], typer.Argument(metavar="[RUN] PATH", help="PATH counts from the run's folder.")],
    to: Annotated[str | None, typer.Option(metavar="DIR", help="Default: fetched-RUN.")] = None,
) -> None:
    """Copy a file or folder from every host of a run to DIR/HOST/PATH."""
    raise typer.Exit(fetch_command.fetch(words, to))


@app.command()
def diff(
    first: Annotated[str, typer.Argument(metavar="RUN", help="The earlier run, such as the one that worked.")],
    second: Annotated[str, typer.Argument(metavar="RUN", help="The later one.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how two runs differ: code, arguments, options, packages, variables' names, hosts and rate."""
    diffing.diff(first, second, as_json)


@app.command()
def stacks(run: Run = None) -> None:
    """Show where each rank of a running job is."""
    jobs.stacks(run)


@app.command()
def top(
    run: Run = None, as_json: Annotated[bool, typer.Option("--json", help="Print it once, as JSON.")] = False
) -> None:
    """Show each rank's step, rate, split of time and line, live. q quits."""
    top_command.top(run, as_json)


@app.command()
def report(
    run: Run = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print its report.")] = False,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write a page with charts, to send on.")] = None,
) -> None:
    """Say how a run went, or is going: its rate, where its time went, findings, restarts and memory."""
    reporting.report(run, as_json, html)


@app.command()
def profile(
    run: Run = None,
    steps: Annotated[int, typer.Option(metavar="N", min=1, max=profiling.MOST_STEPS, help="How many to trace.")] = 3,
    rank: Annotated[
        list[int] | None, typer.Option(metavar="R", min=0, help="Only this rank. May be repeated. Default: all.")
    ] = None,
    to: Annotated[str | None, typer.Option(metavar="DIR", help="Default: profile-RUN.")] = None,
) -> None:
    """Have a running job trace a few steps with torch's profiler, and bring back a Chrome trace for each rank."""
    raise typer.Exit(profiling.profile(run, steps, rank or [], to))


@app.command()
def signal(words: Annotated[list[str], typer.Argument(metavar="[RUN] SIGNAL", help="Such as USR1.")]) -> None:
    """Send a signal to every rank of a running job."""
    jobs.signal(words)


@app.command()
def stop(
    run: Run = None,
    everything: Annotated[bool, typer.Option("--all", help="Every job of yours.")] = False,
    forget: Annotated[bool, typer.Option("--forget", help="Count it as ended if its host does not answer.")] = False,
) -> None:
    """Stop a running job, and wait until it is gone."""
    jobs.stop(run, everything, forget)


def invoke(words: list[str]) -> int:
    """Run the application on these words, and return its exit status."""
    try:
        app(words, prog_name="launch")
    except SystemExit as leaving:
        return int(leaving.code or 0)
    return 0
