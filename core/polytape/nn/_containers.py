"""Modules that hold other modules or parameters, by position or by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Generic, Self, TypeVar

from polytape._base.errors import DTypeError, IndexingError, UnknownNameError
from polytape._base.versioned import own_dict
from polytape._tensor import context
from polytape._tensor.tensor import ArrayLike
from polytape.nn._module import Module, Parameter

T = TypeVar("T", Module, Parameter)


class _Container(Module, Generic[T]):
    """Stores its items as attributes, and caches their names in `_order` for fast indexing."""

    _item_type: type = Module

    def _names(self) -> list[str]:
        context.guard_attribute(self, "_revision")
        if "_order" not in own_dict(self):
            own_dict(self)["_order"] = list(self._members(self._item_type))
        return own_dict(self)["_order"]

    def _item(self, name: str) -> T:
        if (log := context.observer()) is not None:
            log.use(own_dict(self)[name])
        return own_dict(self)[name]

    def _items(self) -> dict[str, T]:
        return {name: self._item(name) for name in self._names()}

    def __setattr__(self, name: str, value: Any) -> None:
        known, was_item = (
            name in own_dict(self),
            isinstance(own_dict(self).get(name), self._item_type),
        )
        super().__setattr__(name, value)
        if "_order" in own_dict(self) and isinstance(value, self._item_type) != was_item:
            if known:
                del own_dict(self)["_order"]
            else:
                own_dict(self)["_order"].append(name)

    def __delattr__(self, name: str) -> None:
        was_item = isinstance(own_dict(self).get(name), self._item_type)
        super().__delattr__(name)
        if "_order" in own_dict(self) and was_item:
            own_dict(self)["_order"].remove(name)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached names, which a shallow copy must not share."""
        return {name: x for name, x in super().__getstate__().items() if name != "_order"}

    def _put(self, name: str, item: T | ArrayLike) -> None:
        if self._item_type is Parameter and not isinstance(item, Parameter | Module | None):
            item = Parameter(item)
        if item is None:
            raise DTypeError(f"{type(self).__name__} cannot hold None")
        self._add(name, item, self._item_type)

    def __len__(self) -> int:
        return len(self._names())


class _List(_Container[T]):
    def __iter__(self) -> Iterator[T]:
        return iter(self._items().values())

    def _name(self, position: int) -> str:
        try:
            return self._names()[position]
        except (IndexError, TypeError):
            raise IndexingError(f"{position!r} is not a position among {len(self)} items") from None

    def _replace_items(self, items: list[T]) -> None:
        """Replace all items, numbering them from zero."""
        for name in self._items():
            delattr(self, name)
        self.extend(items)

    def __getitem__(self, position: int | slice) -> Any:
        if not isinstance(position, slice):
            return self._item(self._name(position))
        return type(self)(list(self)[position])

    def __setitem__(self, position: int, item: T) -> None:
        self._put(self._name(position), item)

    def __delitem__(self, position: int | slice) -> None:
        removed = (
            {*self._names()[position]} if isinstance(position, slice) else {self._name(position)}
        )
        self._replace_items([item for name, item in self._items().items() if name not in removed])

    def append(self, item: T) -> Self:
        """Add an item at the end."""
        return self.extend([item])

    def extend(self, items: Iterable[T]) -> Self:
        """Add several items at the end."""
        number = len(self)
        for item in list(items):
            while str(number) in own_dict(self):
                number += 1
            self._put(str(number), item)
        return self

    def insert(self, position: int, item: T) -> None:
        """Insert an item before a position, and renumber all items."""
        items: list[Any] = list(self.append(item))
        last = items.pop()
        items.insert(position, last)
        self._replace_items(items)


class Sequential(_List[Module]):
    """Calls modules one after another.

    Args:
        *modules: The modules in order, or one dict that names them.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> model(pt.ones((3, 4))).shape
        (3, 2)
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else None
        for name, module in named.items() if named is not None else enumerate(modules):
            self._put(str(name), module)  # type: ignore[arg-type]

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return Sequential(dict(list(self._items().items())[position]))
        return super().__getitem__(position)


class ModuleList(_List[Module]):
    """A list whose modules are registered as submodules.

    Example:
        >>> blocks = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(2))
        >>> list(blocks.state_dict())
        ['0.weight', '1.weight']
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())


class ParameterList(_List[Parameter]):
    """A list of registered parameters. Tensors that are added become parameters."""

    _item_type = Parameter

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(() if values is None else values)


class _Dict(_Container[T], MutableMapping[str, T]):
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __getitem__(self, key: str) -> T:
        if key not in self:
            raise UnknownNameError(
                f"{type(self).__name__} has no {key!r}: its keys are {self._names()}"
            )
        return self._item(key)

    def __contains__(self, key: Any) -> bool:
        context.guard_attribute(self, "_revision")
        return isinstance(own_dict(self).get(key), self._item_type)

    def __setitem__(self, key: str, item: T) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        self[key]
        delattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._names()))


class ModuleDict(_Dict[Module]):
    """A dict whose modules are registered as submodules."""

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        self.update(modules or {})


class ParameterDict(_Dict[Parameter]):
    """A dict of registered parameters. Tensors that are added become parameters."""

    _item_type = Parameter

    def __init__(self, parameters: Mapping[str, Any] | None = None) -> None:
        self.update(parameters or {})
