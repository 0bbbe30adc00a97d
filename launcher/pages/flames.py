"""The page's flame graphs, as figures for Plotly: a box for each frame, as wide as the time that was spent below it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ..node.watch.workers import WORKERS
from ..text.words import show_duration
from .charts import COLOURS, Figure, label, layout

_LEAST_SHARE = 0.003  # of all the time, for a box to be drawn
_ROW_HEIGHT, _LETTERS_ACROSS = 22, 170
_Path = tuple[str, ...]


def of_the_ranks(stacks: Mapping[str, float]) -> Figure | None:
    paths = {tuple(stack.split(";")): seconds for stack, seconds in stacks.items()}
    return _flames({path: seconds for path, seconds in paths.items() if path[0] != WORKERS}, "all ranks")


def of_the_workers(stacks: Mapping[str, float]) -> Figure | None:
    paths = {tuple(stack.split(";")): seconds for stack, seconds in stacks.items()}
    return _flames({path: seconds for path, seconds in paths.items() if path[0] == WORKERS}, "")


def _flames(paths: Mapping[_Path, float], root: str) -> Figure | None:
    """Draw stacks that each begin with their phase. `root` names a box for all of them, if there is to be one."""
    boxes: Counter[_Path] = Counter()
    for path, seconds in paths.items():
        for depth in range(not root, len(path) + 1):
            boxes[path[:depth]] += round(1000 * seconds)  # whole numbers, so that no part exceeds its whole by rounding
    if not (total := max(boxes.values(), default=0)):
        return None
    drawn = _without_go_betweens({path: time for path, time in boxes.items() if time >= _LEAST_SHARE * total})
    numbers = {path: str(number) for number, path in enumerate(drawn)}
    names = [label(path[-1] if path else root) for path in drawn]
    trace = {
        "type": "icicle", "branchvalues": "total", "tiling": {"orientation": "v", "pad": 0},
        "pathbar": {"visible": False}, "ids": list(numbers.values()),
        "parents": [numbers[above[-1]] if above else "" for above in drawn.values()],
        "labels": [label(_fitted(path[-1], boxes[path] / total) if path else root) for path in drawn],
        "values": [boxes[path] for path in drawn],
        "marker": {
            "colors": [COLOURS.get(path[0], "#a3a9b1") if path else "#e4e7eb" for path in drawn],
            "line": {"color": "white", "width": 1},
        },
        "hovertext": [
            f"{name}<br>{boxes[path] / total:.1%}, or {show_duration(boxes[path] / 1000)} in all"
            for name, path in zip(names, drawn, strict=True)
        ],
        "hoverinfo": "text", "textposition": "middle left", "textfont": {"size": 12, "color": "#10161c"},
        "leaf": {"opacity": 1},
    }  # fmt: skip
    height = _ROW_HEIGHT * (1 + max(map(len, drawn.values())))
    frame = layout(height + 10, margin=dict.fromkeys("lrtb", 5), uniformtext={"minsize": 9, "mode": "hide"})
    return {"data": [trace], "layout": frame}


def _fitted(frame: str, share: float) -> str:
    """Shorten a frame for a box of that share of the width. Plotly shows no name that does not fit."""
    place, _, function = frame.partition(" in ")
    place = place.rpartition("/")[2]
    if not function or len(place + function) + 4 <= share * _LETTERS_ACROSS:
        return f"{place} in {function}" if function else frame
    return place if function == "<module>" else function


def _without_go_betweens(boxes: Mapping[_Path, int]) -> dict[_Path, list[_Path]]:
    """Return the boxes worth drawing, each with those above it.

    A library's frame has no line. It is left out where another such has called it, and nearly all its time goes to one
    call of its own.
    """

    def only_passes_on(path: _Path) -> bool:
        below = widest_below.get(path)
        is_a_librarys = len(path) > 2 and ":" not in path[-1] + path[-2]
        return is_a_librarys and below is not None and boxes[below] >= 0.98 * boxes[path]

    widest_below = {path[:-1]: path for path in sorted(boxes, key=boxes.__getitem__) if path}
    kept = {path for path in boxes if not only_passes_on(path)}
    return {path: [path[:depth] for depth in range(len(path)) if path[:depth] in kept] for path in sorted(kept)}
