"""Generated programs give the same events and states on Stoker's engine and on Ignite's.

The differences that docs/migrating/ignite.md lists are evened out, each where it says "Difference".
"""

import collections
import inspect
import itertools
import random
import warnings

import ignite.engine
import pytest

import stoker

EVENTS = [event.name for event in ignite.engine.Events]
COUNTED = [event.name for event in ignite.engine.State.event_to_attr if event.name in EVENTS]
BUSY = ["GET_BATCH_STARTED", "GET_BATCH_COMPLETED", "ITERATION_STARTED", "ITERATION_COMPLETED"]
PROGRAMS_PER_TEST = 250


class Boom(Exception):
    pass


class Unsized:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class WrongLength(Unsized):
    def __len__(self):
        return max(len(self.items) - 1, 1)


class Failing(Unsized):
    def __iter__(self):
        yield from self.items
        raise Boom


def make_data(kind, size, start):
    items = list(range(start, start + size))
    return {
        "list": items,
        "unsized": Unsized(items),
        "wrong length": WrongLength(items),
        "failing": Failing(items),
        "generator": (item for item in items),
        "endless": itertools.count(start),
        "none": None,
    }[kind]


def draw_filter(rng):
    n = rng.randint
    return rng.choice(
        [
            {"every": n(1, 5)},
            {"once": n(1, 9)},
            {"once": [n(1, 12), n(1, 12)]},
            {"before": n(0, 9)},
            {"after": n(0, 9)},
            {"every": n(1, 4), "after": n(0, 5)},
            {"every": n(1, 4), "before": n(0, 12)},
            {"every": n(1, 4), "after": n(0, 5), "before": n(0, 15)},
            {"event_filter": lambda engine, count: count % 3 == 1},
        ]
    )


def draw_action(rng):
    return rng.choice(
        [
            ("terminate", rng.random() < 0.3),
            ("terminate_epoch", rng.random() < 0.3),
            ("interrupt",),
            ("interrupt",),
            ("raise",),
            ("set_data", rng.choice(["list", "unsized"]), rng.randint(1, 5)),
            ("fire",),
            ("set_batch",),
            ("add_handler",),
            ("remove_handler",),
            ("rewind",),
        ]
    )


def draw_run(rng, by_iterations):
    kinds = ["list"] * 4 + ["unsized", "wrong length", "failing", "generator", "endless", "none"]
    kind = rng.choice(kinds)
    arguments = {}
    if kind in ("endless", "none") or rng.random() < 0.3:
        arguments["epoch_length"] = rng.randint(1, 6)
    if rng.random() < 0.8:
        switch = rng.random() < 0.05
        limit = ("max_iters", 16) if by_iterations != switch else ("max_epochs", 4)
        arguments[limit[0]] = rng.randint(1, limit[1])
    return "run", kind, rng.randint(1, 5), arguments


def draw_program(rng):
    by_iterations = rng.random() < 0.35
    commands = []
    for _ in range(rng.randint(1, 4)):
        extra = rng.random()
        if extra < 0.15:
            saved = {"epoch_length": rng.choice([None, 2, 3, 4, 5])}
            saved |= rng.choice([{"iteration": rng.randint(0, 9)}, {"epoch": rng.randint(0, 2)}])
            saved |= {"max_iters": rng.randint(5, 16)} if by_iterations else {"max_epochs": 4}
            commands.append(("load", saved))
        elif extra < 0.22:
            commands.append(("reload",))
        elif extra < 0.3:
            commands.append(("restart",))
        elif extra < 0.36:
            commands.append(("act", rng.choice([("terminate", False), ("set_data", "list", 3)])))
        if commands and commands[-1][0] == "run" and rng.random() < 0.5:
            commands.append(("run", *commands[-1][1:3], {}))
        else:
            commands.append(draw_run(rng, by_iterations))
    return {
        # With few listeners, Stoker skips the events that nobody is due at.
        "recorded": EVENTS if rng.random() < 0.5 else rng.sample(EVENTS, 3),
        "on_exception": rng.choice([None, None, "swallow", "raise"]),
        "filtered": [
            [(rng.choice(COUNTED + BUSY), draw_filter(rng)) for _ in range(rng.randint(1, 2))]
            for _ in range(rng.randint(0, 3))
        ],
        "actions": [
            (rng.choice(["step", "step", *EVENTS, *BUSY]), rng.randint(1, 6), draw_action(rng))
            for _ in range(rng.randint(0, 4))
        ],
        "commands": commands,
    }


class Reference(ignite.engine.Engine):
    def _get_data_length(self, data):
        self.state.epoch_length = None  # Difference: each fresh run measures its data again.
        return super()._get_data_length(data)

    def _setup_engine(self):
        if self.state.epoch_length is None:
            # Difference: Ignite adds a broken-off run's iterations to the length that it measures.
            self._init_iter = 0
        super()._setup_engine()


class Harness:
    """Plays a program on one library's engine, and notes all that a user could see."""

    def __init__(self, library, program):
        self.library, self.program = library, program
        self.trace = []
        self.counts = collections.Counter()
        self.engine = engine = (stoker.Engine if library is stoker else Reference)(self.step)
        engine.register_events("custom")
        engine.add_event_handler("custom", lambda: self.note("custom"))
        self.spare = lambda: self.note("spare")
        engine.add_event_handler(library.Events.ITERATION_COMPLETED(every=2), self.spare)

        acting = {where for where, _, _ in program["actions"]}
        for name in sorted({*program["recorded"], *acting} - {"step", "EXCEPTION_RAISED"}):
            engine.add_event_handler(library.Events[name], self.handler(name))
        for index, events in enumerate(program["filtered"]):
            narrowed = [library.Events[name](**how) for name, how in events]
            joined = narrowed[0] if len(narrowed) == 1 else narrowed[0] | narrowed[1]
            engine.add_event_handler(joined, lambda label: self.note(label), f"filter {index}")
        if program["on_exception"]:
            engine.add_event_handler(library.Events.EXCEPTION_RAISED, self.on_exception)

    def note(self, label, *extra):
        engine, state = self.engine, self.engine.state
        if len(self.trace) > 3000:
            raise OverflowError
        event = getattr(engine.last_event_name, "name", engine.last_event_name)
        self.trace.append(
            (
                *(label, event, state.epoch, state.iteration, state.batch, state.output),
                *(state.epoch_length, state.max_epochs, state.max_iters),
                *(engine.should_terminate, engine.should_terminate_single_epoch, *extra),
            )
        )

    def visit(self, where, *extra):
        self.note(where, *extra)
        self.counts[where] += 1
        for place, count, action in self.program["actions"]:
            if (place, count) == (where, self.counts[where]):
                self.act(*action)

    def step(self, engine, batch):
        self.visit("step", batch)
        return f"output of {batch}"

    def handler(self, name):
        return lambda engine, *_, **value: self.visit(name, value)

    def on_exception(self, engine, error):
        # Difference: giving up a paused run is no error. The other two are for `compare`.
        if isinstance(error, GeneratorExit | OverflowError | ZeroDivisionError):
            raise error
        self.visit("EXCEPTION_RAISED", type(error))
        if self.program["on_exception"] == "raise":
            raise error

    def act(self, what, *arguments):
        engine, events = self.engine, self.library.Events
        if what in ("terminate", "terminate_epoch", "interrupt"):
            getattr(engine, what)(*arguments)
        elif what == "raise":
            raise Boom
        elif what == "set_data":
            engine.set_data(make_data(*arguments, start=500))
        elif what == "fire":
            engine.fire_event("custom")
        elif what == "set_batch":
            engine.state.batch = "replaced"
        elif what == "add_handler":
            engine.add_event_handler(events.ITERATION_COMPLETED(every=3), lambda: self.note("new"))
        elif what == "remove_handler" and engine.has_event_handler(self.spare):
            engine.remove_event_handler(self.spare, events.ITERATION_COMPLETED)
        elif what == "rewind":
            engine.state.iteration = max(engine.state.iteration - 2, 0)

    def play(self):
        engine = self.engine
        for number, (command, *arguments) in enumerate(self.program["commands"]):
            try:
                if command == "run":
                    kind, size, limits = arguments
                    self.run(make_data(kind, size, start=100 * number), limits)
                elif command == "load":
                    engine.load_state_dict(*arguments)
                elif command == "reload":
                    engine.load_state_dict(engine.state_dict())
                elif command == "restart":
                    engine.state.max_epochs = engine.state.max_iters = None
                else:
                    self.act(*arguments[0])
            except (Boom, RuntimeError) as error:
                self.note("raised", type(error))
                # Difference: Ignite's first run after an exception does nothing.
                engine._internal_run_generator = None
            except ValueError:
                # Difference: Ignite may have changed the state before it refused.
                self.trace.append("refused")
                break
            self.note("after", dict(engine.state_dict()), list(engine.state.times))
        engine._internal_run_generator = None  # Ignite complains if it is collected while paused.
        return self.trace

    def run(self, data, limits):
        state = self.engine.state
        if state.max_iters is not None and state.max_epochs is not None:
            # Difference: Ignite takes the max_epochs that it derived for the user's own.
            limits = {key: value for key, value in limits.items() if key != "max_iters"}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert self.engine.run(data, **limits) is state
        self.trace.append(sum("can not provide data" in str(w.message) for w in caught))


def compare(seed):
    """Ignite's trace, after checking Stoker's against it. None if Ignite has no answer."""
    program = draw_program(random.Random(seed))
    reference = Harness(ignite.engine, program)

    # Difference: if the data runs dry before max_iters, Ignite spins for ever or divides by 0.
    @reference.engine.on(ignite.engine.Events.DATALOADER_STOP_ITERATION)
    def stop_spinning(engine):
        if engine.state.max_epochs is None and inspect.isgenerator(engine.state.dataloader):
            raise OverflowError

    try:
        expected = reference.play()
    except (OverflowError, ZeroDivisionError):
        return None
    assert Harness(stoker, program).play() == expected, f"seed {seed}: {program}"
    return expected


@pytest.mark.parametrize("block", range(12))
def test_generated_programs_behave_as_on_ignite(block):
    seeds = range(block * PROGRAMS_PER_TEST, (block + 1) * PROGRAMS_PER_TEST)
    traces = [trace for trace in map(compare, seeds) if trace is not None]

    assert len(traces) > 0.9 * PROGRAMS_PER_TEST
    reached = {entry[0] for trace in traces for entry in trace if isinstance(entry, tuple)}
    assert reached >= {*EVENTS, "raised", "custom", "new"}
