"""Making random generators behave under `--preload` as they would in a fresh interpreter.

There, modules are imported once and the ranks are forked afterwards, so all would draw the same numbers. A generator
that a module seeded must keep its state, and one that it did not must be seeded anew in each rank. A generator's state
does not show which it is, so the calls that seed are watched while the modules are imported.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import random
import sys
from typing import Any, Callable, Iterator

from .importing import AfterImport


class _Origins:
    """Tracks which generators of one library are *unseeded*: their state came from the system, not from a seed.

    A generator that is restored to a state saved from an unseeded one is unseeded too.
    """

    def __init__(self) -> None:
        self.unseeded: set[Any] = set()
        self._unseeded_states: set[str] = set()  # the repr of each state saved from an unseeded generator

    def seeded(self, generator: object, *seed: object, **named: object) -> None:
        # No seed, or None, leaves it unseeded.
        self._mark(generator, all(value is None for value in (*seed, *named.values())[:1]))

    def saved(self, generator: object, state: object) -> None:
        if generator in self.unseeded:
            self._unseeded_states.add(repr(state))

    def restored(self, generator: object, state: object) -> None:
        self._mark(generator, repr(state) in self._unseeded_states)

    def _mark(self, generator: object, unseeded: bool) -> None:
        if unseeded:
            self.unseeded.add(generator)
        else:
            self.unseeded.discard(generator)


class Seeds:
    """Tracks the generators of `random`, numpy and torch.

    Import the modules within `watching`, and then call `after_fork` in each rank.
    """

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._python, self._numpy = _Origins(), _Origins()
        self._entropy: set[int] = set()  # the seeds that numpy and torch have drawn from the system
        self._global_random: Any = vars(random)["_inst"]  # the generator behind `random.random()` and the like
        self._global_state: object = None
        self._bit_generators: list[Any] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        finder = AfterImport({"numpy.random": self._watch_numpy, "torch": self._watch_torch})
        sys.meta_path.insert(0, finder)
        with self._undo:
            self._undo.callback(sys.meta_path.remove, finder)
            self._watch_python()
            yield
        # random.py reseeds its global generator at every fork, by register_at_fork. Save the state to undo that.
        self._global_state = self._global_random.getstate()
        self._bit_generators = self._unseeded_bit_generators()

    def after_fork(self) -> None:
        self._global_random.setstate(self._global_state)
        for generator in self._python.unseeded:
            random.Random.seed(generator)
        for generator in self._bit_generators:
            generator.__init__()
        for module in self._numpy.unseeded:
            module.seed()
        generator = getattr(sys.modules.get("torch"), "default_generator", None)
        if generator and generator.initial_seed() in self._entropy:
            generator.seed()

    def _watch(self, owner: object, name: str, on_call: Callable[..., object]) -> None:
        """Wrap `owner.name` until `watching` ends, so that `on_call` gets each call's result and arguments."""
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def watched(*args: object, **kwargs: object) -> object:
            result = plain(*args, **kwargs)
            if getattr(owner, name) is watched:  # a module may keep the wrapper, and call it after `watching` has ended
                on_call(result, *args, **kwargs)
            return result

        setattr(owner, name, watched)
        self._undo.callback(setattr, owner, name, plain)

    def _watch_python(self) -> None:
        origins = self._python
        origins.seeded(self._global_random)
        self._watch(random.Random, "seed", lambda _, *args, **named: origins.seeded(*args, **named))
        self._watch(random.Random, "getstate", lambda state, generator: origins.saved(generator, state))
        self._watch(random.Random, "setstate", lambda _, generator, state: origins.restored(generator, state))
        # `random.seed` and the like were bound before the methods were wrapped, so bind them again.
        for name in ("seed", "getstate", "setstate"):
            self._undo.callback(setattr, random, name, getattr(random, name))
            setattr(random, name, getattr(self._global_random, name))

    def _watch_numpy(self, module: Any) -> None:
        origins = self._numpy
        origins.seeded(module)
        self._watch(module, "seed", lambda _, *args, **named: origins.seeded(module, *args, **named))
        self._watch(module, "get_state", lambda state, *_, **__: origins.saved(module, state))
        self._watch(module, "set_state", lambda _, state: origins.restored(module, state))
        if hasattr(getattr(module, "bit_generator", None), "randbits"):
            self._watch(module.bit_generator, "randbits", lambda bits, *_: self._entropy.add(bits))

    def _watch_torch(self, module: Any) -> None:
        if hasattr(module, "default_generator"):
            self._entropy.add(module.default_generator.initial_seed())
            self._watch(module, "seed", self._entropy.add)

    def _unseeded_bit_generators(self) -> list[Any]:
        """Find the unseeded generators that modules made for themselves, as with `numpy.random.default_rng()`."""
        base = getattr(sys.modules.get("numpy.random"), "BitGenerator", None)
        found = [each for each in gc.get_objects() if issubclass(type(each), base)] if base else []
        entropies = ((each, getattr(each._seed_seq, "entropy", None)) for each in found)
        return [each for each, entropy in entropies if isinstance(entropy, int) and entropy in self._entropy]
