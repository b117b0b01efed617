"""`engine.state`, which handlers may read and add to."""

from collections.abc import Iterable
from numbers import Number
from typing import TYPE_CHECKING, Any

from stoker.events import Events


class Unstarted(int):
    """A counter's 0 before the first run. Its type shows when a handler is given it by mistake."""

    attribute: str

    @classmethod
    def of(cls, attribute: str) -> "Unstarted":
        zero = cls()
        zero.attribute = attribute
        return zero

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (0,)


class State:
    """`engine.state`: the counters, limits and latest values of a run. Any attribute may be added.

    >>> State(best=0.5).best
    0.5

    Attributes:
        iteration (int): Counts from 1, over the whole run.
        epoch (int): Counts from 1.
        epoch_length (int | None): None until the first epoch on data without a length has ended.
        max_epochs (int | None): The run's limit in epochs.
        max_iters (int | None): The run's limit in iterations.
        batch (Any): The latest batch.
        output (Any): What the step returned for it.
        metrics (dict): The means of the last epoch, and what handlers have reported or assigned.
        dataloader (Iterable | None): The data that the run reads.
        times (dict): The seconds of the last epoch, as "EPOCH_COMPLETED", and of the run, as
            "COMPLETED".
    """

    # An engine that registers events gives its own state a longer copy, never changing this one.
    event_to_attr: dict[Any, str] = {  # noqa: RUF012
        Events.GET_BATCH_STARTED: "iteration",
        Events.GET_BATCH_COMPLETED: "iteration",
        Events.ITERATION_STARTED: "iteration",
        Events.ITERATION_COMPLETED: "iteration",
        Events.EPOCH_STARTED: "epoch",
        Events.EPOCH_COMPLETED: "epoch",
        Events.STARTED: "epoch",
        Events.COMPLETED: "epoch",
    }

    def __init__(self, **attributes: Any) -> None:
        self.iteration = 0
        self.epoch = 0
        self.epoch_length: int | None = None
        self.max_epochs: int | None = None
        self.max_iters: int | None = None
        self.output: Any = None
        self.batch: Any = None
        self.metrics: dict[str, Any] = {}
        self.dataloader: Iterable[Any] | None = None
        self.seed: int | None = None
        self.times: dict[str, float | None] = {"EPOCH_COMPLETED": None, "COMPLETED": None}
        for name, value in attributes.items():
            setattr(self, name, value)

    def get_event_attrib_value(self, event_name: Any) -> int:
        """The counter that belongs to an event, such as `epoch` for `EPOCH_COMPLETED`."""
        if event_name not in self.event_to_attr:
            raise RuntimeError(
                f"Unknown event name '{event_name}': it has no counter. Give it one with "
                'register_events(event, event_to_attr={event: "attribute"}).'
            )
        count: int = getattr(self, self.event_to_attr[event_name])
        return count

    def __repr__(self) -> str:
        return "State:\n" + "".join(
            f"\t{name}: {value if isinstance(value, Number | str | None) else type(value)}\n"
            for name, value in vars(self).items()
        )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
