"""Where the walk starts, and how it follows code to the variables that the code names."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.nn import Module

from stoker.checkpointing.inventory import code, kinds
from stoker.checkpointing.inventory.entry import DATA, SAVED, WATCHED, Entry, Rules
from stoker.checkpointing.inventory.kinds import is_a
from stoker.checkpointing.inventory.members import caches_among, held_by
from stoker.checkpointing.inventory.walker import Walker
from stoker.data.parts import parts_of
from stoker.engine import Engine, Extension

STATE, TRAINING_DATA = "|engine.state", "|data"
"""Keys. A key is a scope, a bar and a path."""

_CLASS_MACHINERY = {"_abc_impl", "_is_protocol", "_fields", "_field_defaults"}


def ownership_of(engine: Engine) -> code.Ownership:
    return code.Ownership(_users_step(engine), _handlers_of(engine))


def walk_data(walker: Walker, data: object, named: Mapping[str, Any]) -> None:
    """The `named` generators count as the data's, and so do named objects that its code uses."""
    walker.entered.update(map(id, parts_of(data)))
    if (seeding := kinds.attributes_of(data).get("seeding")) is not None:
        walker.seen[id(seeding)] = ""  # The position in the data includes it.
    for name, holder in named.items():
        if kinds.kind_of(type(holder)) == "generator":
            walker.add(f"named|{name}", name, holder, DATA)
    walker.add(TRAINING_DATA, "data", data, DATA._replace(is_compared=True))
    walker.run()
    functions = [entry.value for entry in walker.code if type(entry.value) is FunctionType]
    functions += (function for cls in walker.classes for _, function in code.methods_of(cls))
    used = {id(value) for function in functions for _, _, value in code.cells_of(function)}
    used |= {id(f.__globals__.get(name)) for f in functions for name in code.globals_in(f.__code__)}
    used -= walker.seen.keys()
    for name, holder in named.items():
        if id(holder) in used and not kinds.has_state(type(holder)):
            walker.add(f"named|{name}", name, holder, DATA)
    walker.run()


class RunWalk:
    """Walks all of a run but its data: first what is saved, and then what the code can reach."""

    def __init__(self, walker: Walker, engine: Engine, unwalked_events: list[Any]) -> None:
        self._walker, self._engine, self._unwalked_events = walker, engine, unwalked_events
        self._names: set[str] = set()  # That the code so far has used.
        self._followed: set[int] = set()
        self._counts: Counter[str] = Counter()
        self._modules: dict[ModuleType, Rules] = {}
        self._is_comparing = True  # While it follows what the step and the data call.
        self._variables = _variable_names(engine)

    def run(self, named: Mapping[str, Any], data: Walker) -> None:
        walker, engine = self._walker, self._engine
        given = engine.state.dataloader
        # Users name their loader by habit. A list of batches is named to have it saved.
        own_ids = set(map(id, named.values())) - (set() if is_a(given, list) else {id(given)})
        for entry in data.entries.values():
            is_part = entry.kind == "object" and issubclass(type(entry.value), kinds.DATA_TYPES)
            if (is_part or entry.key == TRAINING_DATA) and id(entry.value) not in own_ids:
                walker.seen[id(entry.value)] = ""
        walker.seen |= {id(engine): "", id(engine.state.metrics): ""}

        owners = {id(owner_of(f)) for f in (_users_step(engine), *_handlers_of(engine), given)}
        # Modules first, so that any other name for a layer or a parameter is an alias.
        for name, holder in sorted(named.items(), key=lambda item: not is_a(item[1], Module)):
            # The owner of the step may hold anything, such as all the data.
            rules = SAVED._replace(is_compared=True, is_saved_unchanged=id(holder) not in owners)
            walker.add(f"named|{name}", name, holder, rules)
            if is_a(holder, Module):
                walker.run()
        walker.run()
        self._add_state(engine, STATE, "engine.state")
        self._add_held(engine, "")
        walker.run()

        for key, target in data.seen.items():
            walker.seen.setdefault(key, target and "")
        walker.code += data.code
        walker.classes |= data.classes
        self._add_callable("step|", engine.loop.step)
        self._follow_all()
        self._is_comparing = False
        self._add_handlers(engine, "")
        self._follow_all()

    def _add_state(self, engine: Engine, key: str, path: str) -> None:
        walker = self._walker
        root = walker.add(key, path, engine.state, SAVED)
        for name in engine.state_dict_user_keys:
            rules = SAVED._replace(is_saved_unchanged=True)
            walker.add_member(root, f".{name}", getattr(engine.state, name, None), rules)

    def _add_held(self, engine: Engine, scope: str) -> None:
        """The modules and data that extensions and libraries' handlers were handed."""
        walker = self._walker
        owners = (*engine.extensions, *map(owner_of, _handlers_of(engine)))
        for owner in {id(each): each for each in owners}.values():
            cls = type(owner)
            is_extension = issubclass(cls, Extension)
            is_users = walker.ownership.owns(cls, trusts_state=True)
            if kinds.kind_of(cls) != "object" or (is_users and not is_extension):
                continue
            label = self._unique(f"{scope}held {owner.name if is_extension else cls.__name__}")
            held = () if issubclass(cls, Module | Engine) else held_by(owner, depth=1)
            for step, value in held:
                path = self._variables.get(id(value), cls.__name__ + step)
                if issubclass(type(value), Module | Engine):
                    walker.add(f"{label}|{step}", path, value, SAVED)
            if is_extension and owner.owned_data is not None:
                walker.entered.update(map(id, parts_of(owner.owned_data)))
                walker.add(f"{label}|data", f"{owner.name}.data", owner.owned_data, DATA)

    def _add_handlers(self, engine: Engine, scope: str) -> None:
        walker, cls = self._walker, type(engine)
        for own, value in kinds.attributes_of(engine).items():
            if own not in code.attributes_set_by(Engine):  # A subclass's, or set by a handler.
                walker.add(f"{scope}engine|engine.{own}", f"engine.{own}", value, WATCHED)
        walker.classes.update({cls: WATCHED} if walker.ownership.owns(cls) else {})
        for extension in engine.extensions:
            if walker.ownership.owns(type(extension)):
                self._add_callable(f"{scope}extension|", extension)
        for entry in sorted(engine.dispatcher.entries(), key=lambda entry: entry.serial):
            cls = type(owner_of(entry.handler))
            is_library = not walker.ownership.owns(cls, trusts_state=True)
            # An evaluator starts its metrics again in each of its runs.
            is_metric = scope and is_library and kinds.defines(cls, "reset", "compute")
            is_built_in = entry.owner is not None and not walker.ownership.owns(type(entry.owner))
            if is_metric or is_built_in or entry.event in self._unwalked_events:
                continue
            label = self._add_callable(f"{scope}handler|", entry.handler)
            if type(entry.filter) is FunctionType:
                walker.add(f"{label} filter", "filter", entry.filter, WATCHED)
            for name, value in entry.arguments.items():
                path = self._variables.get(id(value), f"{label.partition('|')[2]}.args[{name!r}]")
                walker.add(f"{label}.args[{name!r}]", path, value, WATCHED)

    def _add_callable(self, scope: str, function: Any) -> str:
        walker, owner = self._walker, owner_of(function)
        is_function = kinds.kind_of(type(owner)) == "code"
        name = getattr(owner, "__name__", "") if is_function else type(owner).__name__
        key = self._unique(scope + name)
        rules = WATCHED._replace(is_compared=self._is_comparing and is_function)
        likely = name if is_function else re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
        if type(function) is BuiltinMethodType and function is not owner:  # As `losses.append`.
            likely = f"{function.__name__}.__self__"
        walker.add(key, self._variables.get(id(owner), likely), owner, rules)
        if function is not owner:
            walker.add(f"{key} call", getattr(function, "__name__", name), function, WATCHED)
        return key

    def _follow_all(self) -> None:
        walker, count = self._walker, -1
        while count != len(walker.entries):
            count = len(walker.entries)
            walker.run()
            while walker.code:
                with suppress(Exception):  # What cannot be read is passed over.
                    self._follow(walker.code.popleft())
            for cls, rules in list(walker.classes.items()):
                self._follow_class(cls, rules)
            for module, rules in list(self._modules.items()):
                self._add_globals(vars(module), sorted(self._names & vars(module).keys()), rules)
            while walker.engines and not self._is_comparing:
                inner = walker.engines.popleft()
                scope = self._unique("engine") + " "
                self._add_state(inner.value, f"{scope}|state", f"{inner.path}.state")
                self._add_held(inner.value, scope)
                self._add_callable(f"{scope}step|", inner.value.loop.step)
                self._add_handlers(inner.value, scope)

    def _follow(self, entry: Entry) -> None:
        walker, value, cls = self._walker, entry.value, type(entry.value)
        if cls is FunctionType:
            entry.rules = entry.rules._replace(is_compared=self._is_comparing)
            self._follow_function(entry)
        elif issubclass(cls, type | ModuleType):
            if walker.ownership.owns(value):
                found = walker.classes if issubclass(cls, type) else self._modules
                found.setdefault(value, entry.rules)
        else:  # A method or a partial.
            rules = WATCHED._replace(loading=entry.rules.loading)
            is_partial = issubclass(cls, functools.partial)
            for name in ("func", "args", "keywords") if is_partial else ("__self__", "__func__"):
                walker.add_member(entry, f".{name}", getattr(value, name, None), rules)

    def _follow_function(self, entry: Entry) -> None:
        walker, function = self._walker, entry.value
        body, is_users = function.__code__, walker.ownership.owns(function)
        rules = WATCHED._replace(loading=entry.rules.loading)
        cells = {}
        for name, cell, value in code.cells_of(function):
            if id(cell) not in self._followed and name != "__class__":
                cells[name] = value
                self._followed.add(id(cell))
        if not is_users:  # Only what a decorator or a factory was given.
            for name, value in cells.items():
                if self._may_be_given(value):
                    walker.add_member(entry, f".{name}", value, rules)
            return
        names, scope = code.names_in(body), function.__globals__
        self._names.update(names)
        caches: set[str] = set()
        if rules.loading is not None and (entry.parent or function.__name__ in rules.loading):
            rules = rules._replace(loading=rules.loading.union(names))
            variables = {name: scope.get(name) for name in code.globals_in(body)} | cells
            caches = caches_among(walker.ownership, variables, code.writes_in(body))
            for name in caches:
                walker.skip(entry, name, variables[name])
        else:
            rules = WATCHED
        closure = self._unique(body.co_qualname) if cells else ""
        for name, value in cells.items():
            if name not in caches:
                self._add_variable(f"{closure}|{name}", name, value, rules)
        self._add_globals(scope, [n for n in code.globals_in(body) if n not in caches], rules)
        defaults = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
        for argument, value in defaults.items():
            if kinds.kind_of(type(value)) != "atom":
                walker.add_member(entry, f".defaults[{argument!r}]", value, WATCHED)
        for name, value in vars(function).items():
            walker.add_member(entry, f".{name}", value, WATCHED)

    def _add_globals(self, scope: dict[str, Any], names: Iterable[str], rules: Rules) -> None:
        module = str(scope.get("__name__", "__main__"))
        is_script = module == "__main__" or scope is _globals_of(_users_step(self._engine))
        key, path = ("|", "") if is_script else (f"{module}|", f"{module.rpartition('.')[2]}.")
        for name in names:
            if name in scope and not name.startswith("__"):
                self._add_variable(key + name, path + name, scope[name], rules)

    def _add_variable(self, key: str, path: str, value: Any, rules: Rules) -> None:
        """A function that the data calls is the data's code. Any other variable is not its."""
        is_called = type(value) is FunctionType and value.__name__ in (rules.loading or ())
        self._walker.add(key, path, value, rules if is_called else WATCHED)

    def _follow_class(self, cls: type, rules: Rules) -> None:
        walker = self._walker
        loading, writes = code.loading_code(cls, rules.loading or frozenset())
        for base in filter(walker.ownership.owns, cls.__mro__):
            walker.classes.setdefault(base, rules)
            key, path = f"class {base.__qualname__}|{base.__name__}.", f"{base.__name__}."
            for name, function in code.methods_of(base):
                is_called = name in self._names or name == "forward" or name in code.LOADING_METHODS
                if id(function) not in walker.seen and (is_called or not self._is_comparing):
                    own = WATCHED._replace(loading=loading if name in loading else None)
                    walker.add(self._unique(key + name), path + name, function, own)
            if id(base) not in self._followed and kinds.kind_of(base) != "atom":
                self._followed.add(id(base))
                own_members = vars(base).items()
                values = {k: v for k, v in own_members if not kinds.defines(type(v), "__get__")}
                left_out = caches_among(walker.ownership, values, writes) | _CLASS_MACHINERY
                for name, value in values.items():
                    if not name.startswith("__") and name not in left_out:
                        walker.add(key + name, path + name, value, WATCHED)

    def _may_be_given(self, value: object) -> bool:
        cls = type(value)
        is_users = self._walker.ownership.owns(cls, trusts_state=True)
        return is_users or kinds.kind_of(cls) == "code" or issubclass(cls, Module)

    def _unique(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name} {self._counts[name]}"


def owner_of(handler: Any) -> Any:
    """The object that a method is bound to. Any other handler is its own owner."""
    while is_a(handler, functools.partial):
        handler = handler.func
    is_method = kinds.kind_of(type(handler)) == "code" and not is_a(handler, type)
    owner = getattr(handler, "__self__", None) if is_method else None
    return handler if owner is None or is_a(owner, ModuleType) else owner


def _users_step(engine: Engine) -> Any:
    return engine.loop.step if engine.loop.inner_step is None else engine.loop.inner_step


def _handlers_of(engine: Engine) -> list[Any]:
    return [entry.handler for entry in engine.dispatcher.entries()]


def _globals_of(function: Any) -> dict[str, Any]:
    while type(function) is functools.partial or type(function) is MethodType:
        function = function.__func__ if is_a(function, MethodType) else function.func
    return function.__globals__ if type(function) is FunctionType else {}


def _variable_names(engine: Engine) -> dict[int, str]:
    """What the script calls its objects, for those that no code names."""
    functions = (_users_step(engine), *_handlers_of(engine))
    return {
        id(value): name
        for scope in {id(scope): scope for scope in map(_globals_of, functions)}.values()
        if scope.get("__name__", "").partition(".")[0] != "stoker"
        for name, value in list(scope.items())
        if name[0] != "_" and kinds.kind_of(type(value)) not in ("atom", "code")
    }
