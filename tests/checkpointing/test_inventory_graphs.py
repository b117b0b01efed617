"""State at random paths of random object graphs, with cycles and aliases, is restored or named."""

import collections
import random
import re
import types
from contextlib import suppress

import numpy as np
import pytest
import torch
from jobs import Killed, kill
from scripts import warnings_of
from torch import nn

from stoker import Engine, Events
from stoker.extensions import Checkpoint


class Node:
    pass


class Slotted:
    __slots__ = ("a", "b", "c")


class Data(Node):
    def __iter__(self):
        return iter(range(3))


HOLDERS = [list, dict, collections.OrderedDict, collections.deque, Node, Slotted]
HOLDERS += [types.SimpleNamespace]
SEQUENCES, KEYS = (list, collections.deque), "abc"


def members(value):
    if isinstance(value, (*SEQUENCES, tuple)):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, Node | Slotted | types.SimpleNamespace | nn.Module):
        return [(key, getattr(value, key)) for key in KEYS if hasattr(value, key)]
    return []


def reachable(roots):
    found, seen = [], set()
    for value in (queue := list(roots)):
        if id(value) not in seen and not isinstance(value, int | float | str | type(None)):
            seen.add(id(value))
            found.append(value)
            queue += (member for _, member in members(value))
    return [value for value in found if not isinstance(value, tuple)]  # A copy is as good.


def described(roots):
    """Every value, and which of them are the same object. It shares no code with the inventory."""
    objects = reachable(roots)
    numbers = {id(value): number for number, value in enumerate(objects)}

    def reference(value):
        if isinstance(value, tuple):
            return tuple(map(reference, value))
        return f"object {numbers[id(value)]}" if id(value) in numbers else value

    def content(value):
        if isinstance(value, torch.Tensor | np.ndarray):
            return value.tolist()
        if isinstance(value, random.Random):
            return value.getstate()
        return [(key, reference(member)) for key, member in members(value)]

    return [list(map(reference, roots)), *((type(each), content(each)) for each in objects)]


def new_value(rng, existing):
    choices = [
        rng.random,
        lambda: rng.choice([None, "text", 7]),
        lambda: torch.full((2,), rng.random()),
        lambda: np.full(2, rng.random()),
        lambda: random.Random(rng.random()),
        lambda: (rng.random(), rng.choice(existing)),
        lambda: [[rng.random()] if rng.random() < 0.5 else 0 for _ in range(70)],
        *[lambda: rng.choice(existing)] * 2,
        *[lambda: rng.choice(HOLDERS)()] * 4,
    ]
    return rng.choice(choices)()


def mutate(rng, roots):
    """Change one object that can be reached from the roots."""
    objects = reachable(roots)
    short = [
        value for value in objects if not isinstance(value, list) or len(value) != 1
    ]  # Or most would be the items of long lists.
    target = rng.choice(short if rng.random() < 0.9 else objects)
    plain = [each for each in objects if not isinstance(each, nn.Module | Data)] or [None]
    value, key, removes = new_value(rng, plain), rng.choice(KEYS), rng.random() < 0.15
    if isinstance(target, torch.Tensor | np.ndarray):
        target[0] += 1
    elif isinstance(target, random.Random):
        target.random()
    elif isinstance(target, SEQUENCES):
        if target and removes:
            target.pop()
        else:
            target.insert(rng.randint(0, len(target)), value)
    elif isinstance(target, dict):
        target.pop(key, None) if removes else target.update({key: value})
    else:
        delattr(target, key) if removes and hasattr(target, key) else setattr(target, key, value)


def run(out, seed, stop, has_hidden):
    """Returns the graph as the run leaves it."""
    rng, model, named, data = random.Random(seed), nn.Identity(), Node(), Data()
    on_state, hidden = {}, []
    roots = [model, named, on_state] if seed % 3 else [data]
    roots += [hidden] * has_hidden
    for _ in range(40):
        mutate(rng, roots)
    # The script's other names for some objects. The step reaches these only through the roots.
    names = reachable(roots)

    def step(engine, batch):
        draws = random.Random(seed * 100 + engine.state.iteration)
        for _ in range(4):
            mutate(draws, roots)

    trainer = Engine(step, out=out)
    trainer.state.graph = on_state
    trainer.extend(Checkpoint({"model": model, "named": named}, trigger=(stop or 9, "iteration")))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=(stop or 9) + 1), kill)
    with suppress(Killed):
        trainer.run(data, max_epochs=2)
    still_held = set(map(id, reachable(roots)))
    return described([*roots, *(v if id(v) in still_held else None for v in names)])


@pytest.mark.parametrize("has_hidden", [False, True], ids=["saved", "with a closure"])
def test_state_anywhere_is_restored_or_named(tmp_path, has_hidden):
    outcomes = collections.Counter()
    for seed in range(30):
        results, out = [], tmp_path / str(seed)

        def attempt(folder, stop, seed=seed, results=results):
            results.append(run(folder, seed, stop, has_hidden))

        warnings_of(attempt, out / "unbroken", None)
        warnings_of(attempt, out, 1 + seed % 5)
        messages = warnings_of(attempt, out, None)
        is_exact = results[0] == results[2]
        is_named = any(
            re.search(r"^  (hidden|roots|model|named|engine|data)", m, re.M) for m in messages
        )
        assert is_exact or is_named, seed
        outcomes[is_exact, is_named] += 1
    if has_hidden:
        assert outcomes[False, True] > 7
    else:
        assert outcomes[True, False] == 30
