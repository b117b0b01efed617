"""Attaches, detaches and closes an engine's extensions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from stoker.engine.dispatcher import Dispatcher
from stoker.engine.extension import Extension, Part
from stoker.engine.triggers import Trigger
from stoker.events import Events, is_priority
from stoker.messages import describe
from stoker.reporting.routes import Routes
from stoker.storage.folder import RunFolder


class ExtensionList:
    """`engine.extensions`, in the order of attachment."""

    def __init__(self, dispatcher: Dispatcher, routes: Routes, files: RunFolder) -> None:
        self._dispatcher, self._routes, self._files = dispatcher, routes, files
        self._attached: list[Extension] = []
        self.are_running = False

    def __iter__(self) -> Iterator[Extension]:
        return iter(self._attached)

    def __contains__(self, candidate: object) -> bool:
        return any(candidate is extension for extension in self._attached)

    @property
    def saver(self) -> Extension | None:
        """The one that has a `run_hook`."""
        return next((extension for extension in self._attached if extension.run_hook), None)

    def add(self, engine: Any, extensions: tuple[Extension, ...], trigger: Trigger | None) -> None:
        for extension in extensions:
            check_extension(extension)
        with ExitStack() as undo:
            for extension in extensions:
                self._check_fits(extension)
                undo.callback(self.remove, extension)
                if trigger is not None:
                    undo.callback(setattr, extension, "trigger", extension.trigger)
                    extension.trigger = trigger
                self._attach(engine, extension)
            undo.pop_all()

    def remove(self, extension: Extension) -> None:
        was_running = self.are_running and extension in self
        self._attached = [other for other in self._attached if other is not extension]
        for entry in self._dispatcher.entries():
            if entry.owner is extension:  # An event that is firing must not call it once closed.
                entry.filter = lambda engine, count: False
        self._dispatcher.remove(lambda entry: entry.owner is extension)
        self._routes.release(extension)
        self._files.release(extension)
        if was_running:
            extension.close()

    def call_each(self, action: Callable[[Extension], object]) -> None:
        """In the order of their priorities, and on every one even if some raise."""
        with ExitStack() as calls:
            calls.callback(setattr, self._dispatcher, "caller", self._dispatcher.caller)
            in_order = sorted(self._attached, key=lambda extension: -extension.priority)
            for extension in reversed(in_order):
                calls.callback(action, extension)
                calls.callback(setattr, self._dispatcher, "caller", extension.name)

    def wrap(self, part: Part, function: Callable[..., Any]) -> Callable[..., Any]:
        for extension in self._attached:
            function = extension.wrap(part, function)
        return function

    def _check_fits(self, extension: Extension) -> None:
        kind = type(extension).__name__
        if extension in self:
            raise ValueError(
                f"this {kind} is attached already. To run it on several events, join them with |."
            )
        if extension.run_hook and self.are_running:
            raise RuntimeError(f"{kind} must be attached before run() is called.")
        if extension.run_hook and self.saver is not None:
            raise ValueError(
                f"this engine has a {type(self.saver).__name__} already, and a run is saved as one "
                "whole. Name all the objects in one. To save at other times too, call "
                "checkpoint(engine) in a handler."
            )

    def _attach(self, engine: Any, extension: Extension) -> None:
        dispatcher, started = self._dispatcher, self._dispatcher.events[Events.STARTED]
        if self.are_running:  # A copy: if STARTED is firing, it must not reach the new entries.
            started.entries = list(started.entries)
        outer, dispatcher.attaching = dispatcher.attaching, extension
        try:
            extension.attach(engine)
            if extension.trigger is not None:
                engine.add_event_handler(extension.trigger, extension)
        finally:
            dispatcher.attaching = outer
        self._attached.append(extension)
        if self.are_running:  # It joins a run that is under way, and still needs its start.
            own = [e for e in started.entries if e.owner is extension]
            dispatcher.fire_aside(engine, Events.STARTED, only=own)


def check_extension(candidate: Any) -> None:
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
