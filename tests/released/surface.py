"""Prints what a program may rely on, a fact on each line. A release's lines must stay true in every later one.

To pin a release, run this with its checkout on PYTHONPATH, and keep the output as RELEASE/surface.txt.
"""

import dataclasses
import importlib
import inspect
import typing

import typer

import launcher
from launcher.cli.app import app

MODULES = ("api", "errors", "events", "once", "options", "results")


def parameters(name, function):
    found = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    yield f"{name} requires ({', '.join(each.name for each in found if each.default is each.empty)})"
    for place, each in enumerate(found):
        where = "by keyword" if each.kind is each.KEYWORD_ONLY else f"in place {place}"
        yield f"{name} takes {each.name} {where}" + ("" if each.default is each.empty else f", or {each.default!r}")


def of_class(name, value):
    yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
    if typing.is_typeddict(value):
        yield from (f"{name} has the key {key}" for key in value.__annotations__)
        return
    if issubclass(value, tuple):  # a field more would break unpacking
        yield f"{name} unpacks as {', '.join(value._fields)}"
    if issubclass(value, tuple) or dataclasses.is_dataclass(value) or "__init__" in vars(value):
        yield from parameters(name, value)
    for member, each in vars(value).items():
        if isinstance(each, property):
            yield f"{name}.{member} is a property"
        elif inspect.isfunction(each) and (member[0] != "_" or member in ("__enter__", "__exit__")):
            yield from parameters(f"{name}.{member}", each)


def library():
    for name in launcher.__all__:
        yield f"launcher exports {name}, a {type(getattr(launcher, name)).__name__}"
    for module in (importlib.import_module(f"launcher.{name}") for name in MODULES):
        yield from (f"{module.__name__} exports {name}" for name in getattr(module, "__all__", ()))
        for name, value in vars(module).items():
            if name[0] != "_" and getattr(value, "__module__", None) == module.__name__:
                yield from (of_class if inspect.isclass(value) else parameters)(f"{module.__name__}.{name}", value)


def command_line():
    top = typer.main.get_command(app)
    for name, command in {"launch": top, **{f"launch {name}": each for name, each in top.commands.items()}}.items():
        yield f"{name} is a command"
        for option in command.params:
            for flag in (each for each in option.opts if each.startswith("-")):
                yield f"{name} {flag}" + ("" if option.is_flag else " VALUE")


if __name__ == "__main__":
    print(*library(), *command_line(), sep="\n")
