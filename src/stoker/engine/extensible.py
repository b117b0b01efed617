"""Attaches and detaches extensions, and gives them reports and files."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from stoker.engine.dispatcher import RemovableEventHandle
from stoker.engine.extension import Extension
from stoker.engine.joining import share_windows
from stoker.engine.loop import Loop
from stoker.engine.steering import Pausable
from stoker.engine.triggers import Trigger
from stoker.events import Events, is_priority
from stoker.messages import describe
from stoker.reporting.keys import Keys, KeysLike
from stoker.reporting.routes import Listener, Source
from stoker.storage.folder import Name, RunFolder


class Extensible(Loop):
    """The part of an engine that extensions see."""

    def __init__(self, step: Callable[..., Any], out: Name | None) -> None:
        super().__init__(step)
        self.files = RunFolder(out)
        self._extensions: list[Extension] = []
        self._running: Pausable | None = None
        self._joins = True

    @property
    def out(self) -> Path | None:
        """The run's folder. It is created when a run starts."""
        return self.files._out

    @property
    def reported_keys(self) -> list[str]:
        """Every key that has been reported in this run."""
        return list(self._reports.routes.seen)

    def extend(self, *extensions: Extension, trigger: Trigger | None = None) -> None:
        """Attach extensions, all or none. A `trigger` replaces their own."""
        for extension in extensions:
            _check_extension(extension)
        with ExitStack() as undo:
            for extension in extensions:
                if self._is_attached(extension):
                    raise ValueError(
                        f"this {type(extension).__name__} is attached already. To run it on "
                        "several events, join them with |."
                    )
                undo.callback(self._detach, extension)
                if trigger is not None:
                    undo.callback(setattr, extension, "trigger", extension.trigger)
                    extension.trigger = trigger
                self._attach(extension)
            undo.pop_all()

    def listen(
        self, listener: Listener, keys: KeysLike = None, *, source: Source | None = None
    ) -> None:
        """Call `listener(key, value, weight)` for each reported value, such as `Window.add`.

        A value is a float, a media wrapper, or a float64 tensor that is still on its accelerator.
        `source` narrows it to what the "step" reports, or to what any "handler" does.
        """
        if not callable(listener):
            raise TypeError(
                f"listen takes a function such as window.add, not {describe(listener)}."
            )
        if source not in (None, "step", "handler"):
            raise ValueError(f'source= is {describe(source)}, not "step" or "handler".')
        self._reports.routes.listen(listener, Keys(keys), source, self._attaching)
        share_windows(self)

    def add_event_handler(
        self, event_name: Any, handler: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Call `handler(*args, **kwargs)` on an event or trigger.

        The engine is passed too if a required parameter is left for it. An extension is attached
        whole, with this event as its trigger.
        """
        if isinstance(handler, type) and issubclass(handler, Extension):
            _check_extension(handler)
        if not isinstance(handler, Extension) or handler is self._attaching:
            return super().add_event_handler(event_name, handler, *args, **kwargs)
        if args or kwargs:
            raise TypeError(
                f"{type(handler).__name__} is an extension, and takes its arguments in its "
                "constructor, not after it."
            )
        self._points(event_name)
        self.extend(handler, trigger=event_name)
        return RemovableEventHandle(self, event_name, lambda engine: engine._detach(handler))

    def has_event_handler(self, handler: Callable[..., Any], event_name: Any = None) -> bool:
        if event_name is None and self._is_attached(handler):
            return True
        return super().has_event_handler(handler, event_name)

    def remove_event_handler(self, handler: Callable[..., Any], event_name: Any) -> None:
        """Remove a handler, or one equal to it, from the event. An extension is detached whole."""
        if isinstance(handler, Extension) and self._is_attached(handler):
            self._detach(handler)
        else:
            super().remove_event_handler(handler, event_name)

    def _is_attached(self, candidate: object) -> bool:
        return any(candidate is extension for extension in self._extensions)

    def _attach(self, extension: Extension) -> None:
        started = self._channels[Events.STARTED]
        if self._running is not None:
            started.entries = list(started.entries)  # If it is firing, it leaves these to us.
        outer, self._attaching = self._attaching, extension
        try:
            extension.attach(self)  # type: ignore[arg-type]
            if extension.trigger is not None:
                self.add_event_handler(extension.trigger, extension)
        finally:
            self._attaching = outer
        self._extensions.append(extension)
        if self._running is not None:
            # It joins a run that is under way, and still needs its start.
            share_windows(self)
            event = self.last_event_name
            self._fire(started, entries=[e for e in started.entries if e.owner is extension])
            self.last_event_name = event

    def _detach(self, extension: Extension) -> None:
        was_running = self._running is not None and self._is_attached(extension)
        self._extensions = [other for other in self._extensions if other is not extension]
        for channel in self._channels.values():
            for entry in channel.entries:
                if entry.owner is extension:  # It is about to be closed, so it loses its turn.
                    entry.filter = lambda engine, count: False
        self._remove(lambda entry: entry.owner is extension)
        self._reports.routes.release(extension)
        self.files._release(extension)
        if was_running:
            extension.close()

    def _close_extensions(self) -> None:
        """Close each one, in the order in which they run, even if some raise."""
        with ExitStack() as closing:
            in_order = sorted(self._extensions, key=lambda extension: -extension.priority)
            for extension in reversed(in_order):
                closing.callback(extension.close)


def _check_extension(candidate: Any) -> None:
    if isinstance(candidate, Extension):
        if not is_priority(candidate.priority):
            raise TypeError(
                f"the priority of {type(candidate).__name__} is {describe(candidate.priority)}, "
                "not a number such as Priority.READER."
            )
        return
    if isinstance(candidate, type) and issubclass(candidate, Extension):
        fix = f"Create one: {candidate.__name__}(...)."
    elif isinstance(candidate, list | tuple):
        fix = "Unpack it: extend(*extensions)."
    else:
        fix = (
            "Subclass stoker.Extension, attach a plain function with add_event_handler(event, "
            "function), or hand a sink to LogReport(to=[...])."
        )
    raise TypeError(f"{describe(candidate)} is not an extension. {fix}")
