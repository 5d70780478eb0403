"""The base of all layers: a tree of modules with tensors at its leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from polytape._base.dtypes import NAMES, DType, as_dtype, kind
from polytape._base.errors import ArgumentError, DTypeError, RecordingError, UnknownNameError
from polytape._base.versioned import own_dict
from polytape._engine.engine import Engine
from polytape._engine.storage import Storage, storage_of
from polytape._ops.quantized import Quantized
from polytape._tensor import context, lost_writes
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.narrowing import stored_as
from polytape._tensor.restore import assign_all, check_keys
from polytape._tensor.tensor import ArrayLike, Tensor

MAX_DEPTH = 100  # Of modules within modules, each of which takes a few of Python's frames.


class Parameter(Tensor):
    """A tensor that a module trains."""

    __slots__ = ("_blank_version", "_replaced")

    def __init__(self, data: ArrayLike, requires_grad: bool = True) -> None:
        context.refuse_recording("a parameter")
        tensor = as_tensor(data)
        super().__init__(tensor.spec, tensor._data)
        self.requires_grad = requires_grad
        self._replaced = False  # By `Module.to`, which an earlier optimizer must not miss.
        self._blank_version: int | None = None

    def __copy__(self) -> Parameter:
        return self._successor(self)

    def _blanked(self) -> Parameter:
        """Note that it holds anything until it is next written, as after `skip_init`."""
        self._blank_version = storage_of(self).version
        return self

    def _is_blank(self) -> bool:
        return isinstance(self._data, Storage) and self._data.version == self._blank_version

    def _successor(self, data: Tensor) -> Parameter:
        new = Parameter(data, self._requires_grad)
        return new._blanked() if self._is_blank() else new


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(context.Stateful):
    """Subclass it and write `forward`. Attributes that are parameters or modules belong to it."""

    _training = True
    _buffers: frozenset[str] = frozenset()
    _unsaved: frozenset[str] = frozenset()
    _revision = 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The work that calling the module does."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.recording.get() is not None:
            context.watch(self, "forward")
            with context.setting(context.recording, None):  # The function reads none of this.
                self._tensors()  # Names them, for the tape.
        try:
            return self.forward(*args, **kwargs)
        except RecursionError:
            self._walk()  # It names the cause, if that is the nesting. A call is too hot to walk.
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        old = own_dict(self).get(name)
        if isinstance(old, Parameter) and not isinstance(value, Parameter | Quantized | None):
            raise DTypeError(
                f"{type(self).__name__}.{name} is a parameter: give an nn.Parameter, or assign()"
            )
        if name in self._buffers and value is not None:
            value = as_tensor(value)
        if isinstance(value, Tensor):
            lost_writes.keep(value)
        member = name in self._buffers or isinstance(old, Parameter | Module)
        if value is not old and (member or isinstance(value, Parameter | Module)):
            if context.is_recording() and member and isinstance(old, Tensor):
                raise RecordingError(
                    f"a replay cannot replace {type(self).__name__}.{name}: use assign()"
                )
            self._revise()
        if (log := context.observer()) is not None:
            log.will_set(self, name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        context.watch(self, name)
        super().__delattr__(name)
        self._buffers -= {name}
        self._revise()

    def _revise(self) -> None:
        """Its parameters, buffers or modules have changed. A recording that listed them notices."""
        context.watch(self, "_revision")
        context.Stateful.__setattr__(self, "_revision", self._revision + 1)

    @property
    def training(self) -> bool:
        """True unless `eval` was called. A `jit` function that reads it is recorded for each."""
        context.watch(self, "_training")
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = bool(mode)

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and, through their own `train`, in the modules inside."""
        self.training = mode
        try:
            for child in self.children():
                child.train(mode)
        except RecursionError:
            self._walk()
            raise
        return self

    def eval(self) -> Self:
        """`train(False)`: dropout is off, and batch norm uses its running figures."""
        return self.train(False)

    def _add(self, name: str, value: Any, wanted: type) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise ArgumentError(
                f"{name!r} cannot name a part of {type(self).__name__}: it needs a string that "
                "has no dot and is no method's name"
            )
        if not (value is None or isinstance(value, wanted)):
            raise DTypeError(
                f"{type(self).__name__} takes a {wanted.__name__} as {name!r}, "
                f"and got a {type(value).__name__}"
            )
        setattr(self, name, value)

    def add_module(self, name: str, module: Module | None) -> None:
        """As setting the attribute, with a check of the name."""
        self._add(name, module, Module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """As setting the attribute, with a check of the name."""
        self._add(name, param, Parameter)

    def register_buffer(self, name: str, tensor: ArrayLike | None, persistent: bool = True) -> None:
        """Add a tensor that is not trained. If `persistent`, it is in the state dict."""
        self._add(name, None if tensor is None else as_tensor(tensor), Tensor)
        self._buffers |= {name}
        self._revise()
        self._unsaved = self._unsaved - {name} if persistent else self._unsaved | {name}

    def _members(self, wanted: type) -> dict[str, Any]:
        found = {name: value for name, value in own_dict(self).items() if isinstance(value, wanted)}
        if (log := context.observer()) is not None:
            log.watch(self, "_revision")
            for member in found.values():
                log.use(member)
        return found

    def _walk(self, prefix: str = "") -> list[tuple[str, Module]]:
        """A module that is shared comes under each of its names."""
        found, stack = [], [(prefix, self, 0)]
        while stack:
            path, module, depth = stack.pop()
            if depth > MAX_DEPTH:
                raise ArgumentError(
                    f"the modules in {type(self).__name__} are nested more than {MAX_DEPTH} deep, "
                    f"or one holds itself, from {path[:40]!r} on: for a long chain, use one "
                    "Sequential"
                ) from None
            found.append((path, module))
            for name, child in reversed(module._members(Module).items()):
                stack.append((_joined(path, name), child, depth + 1))
        return found

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each module that this one holds itself, once, with its name."""
        return _first_names(self._members(Module))

    def children(self) -> Iterator[Module]:
        """Each module that this one holds itself, once."""
        return (child for _, child in self.named_children())

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all inside it, each once, with its dotted name."""
        return _first_names(dict(self._walk(prefix)))

    def modules(self) -> Iterator[Module]:
        """This module and all inside it, each once."""
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> Module:
        """The module with this dotted name."""
        found: Any = self
        for name in str(target).split(".") if target != "" else ():
            if not isinstance(found := own_dict(found).get(name), Module):
                raise UnknownNameError(f"{type(self).__name__} has no module called {target!r}")
        return found

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call a function on each module inside, and then on this one."""
        self._walk()  # Refuses what is too deep to recurse into.
        for child in list(self.children()):
            child.apply(fn)
        fn(self)
        return self

    def _own_tensors(self) -> dict[str, Tensor]:
        found = self._members(Tensor)
        return {n: x for n, x in found.items() if isinstance(x, Parameter) or n in self._buffers}

    def _tensors(self, *, recurse: bool = True, saved: bool = False) -> dict[str, Tensor]:
        found = {}
        for prefix, module in self._walk() if recurse else [("", self)]:
            for name, tensor in module._own_tensors().items():
                key = _joined(prefix, name)
                tensor.name = tensor.name or (key if recurse else None)
                if not (saved and name in module._unsaved):
                    found[key] = tensor
        return found

    def _refuse_unregistered(self, own: Mapping[str, Tensor]) -> None:
        """Parameters that only a plain list or dict holds would be neither trained nor saved."""
        known = set(map(id, own.values()))
        for prefix, module in self._walk():
            for name, value in own_dict(module).items():
                if name.startswith("_") or not isinstance(value, list | tuple | dict | set):
                    continue
                if any(id(x) not in known for x in _parameters_in(value, self)):
                    raise ArgumentError(
                        f"{type(self).__name__}.{_joined(prefix, name)} is a plain "
                        f"{type(value).__name__}, so the parameters in it would be neither trained "
                        "nor saved: use nn.ModuleList, ModuleDict, ParameterList or ParameterDict. "
                        "To keep them out, begin its name with an underscore"
                    )

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Each parameter once, even if it is shared."""
        tensors = self._tensors(recurse=recurse)
        if recurse:
            self._refuse_unregistered(tensors)
        return ((name, x) for name, x in _first_names(tensors) if isinstance(x, Parameter))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once. With `recurse`, those of the modules inside too."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, *, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Each buffer once, with its dotted name."""
        found = _first_names(self._tensors(recurse=recurse))
        return ((name, x) for name, x in found if not isinstance(x, Parameter))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer once. With `recurse`, those of the modules inside too."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def zero_grad(self) -> None:
        """Forget the gradients of all parameters."""
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the parameters, or let them train again."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move to an engine, give the floats a dtype, or both. Make the optimizer afterwards."""
        if isinstance(device, str) and device not in NAMES:
            raise DTypeError(f"to takes a dtype or an engine, such as Engine({device!r})")
        if dtype is None and not isinstance(device, Engine):
            device, dtype = None, device
        if dtype is not None and kind(dtype := as_dtype(dtype)) != "f":
            raise DTypeError(f"to converts to floating-point dtypes, not to {dtype}")

        quantized = [module for module in self.modules() if isinstance(module, Quantized)]
        packed = {id(part) for weight in quantized for part in weight._parts()}

        def moved(x: Tensor) -> Tensor:
            stays = dtype is None or kind(x.dtype) != "f" or id(x) in packed
            new = x if stays or x.dtype == dtype else _converted(x, dtype)
            new = new if device is None else new.to(device)
            if isinstance(x, Parameter) and new is not x:
                return x._successor(new)
            return new

        with context.no_grad():
            new = {id(x): moved(x) for _, x in _first_names(self._tensors())}
        for module in self.modules():
            for name, tensor in module._own_tensors().items():
                setattr(module, name, new[id(tensor)])
                if isinstance(tensor, Parameter) and new[id(tensor)] is not tensor:
                    tensor._replaced = tensor.requires_grad
        for weight in quantized if dtype is not None else ():
            weight.dtype = dtype
            weight._revise()
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and buffers as they are now; later training does not change these."""
        tensors = self._tensors(saved=True)
        self._refuse_unregistered(tensors)
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def load_state_dict(
        self, state_dict: Mapping[str, ArrayLike], strict: bool = True
    ) -> IncompatibleKeys:
        """Take the values of tensors or arrays. If a key or a shape is wrong, nothing changes."""
        own = self._tensors(saved=True)
        check_keys(state_dict, own if strict else (), None if strict else state_dict)
        assign_all({name: (x, state_dict[name]) for name, x in own.items() if name in state_dict})
        return IncompatibleKeys(
            [name for name in own if name not in state_dict],
            [name for name in state_dict if name not in own],
        )

    def extra_repr(self) -> str:
        """The options that `repr` shows. A subclass may override it."""
        return ""

    def __getstate__(self) -> dict[str, Any]:
        self._walk()  # Refuses what is too deep for `copy.deepcopy`.
        return own_dict(self)

    def __repr__(self) -> str:
        self._walk()  # Refuses what is too deep to recurse into.
        lines = [f"\n({name}): {child!r}" for name, child in self._members(Module).items()]
        inside = "".join(lines).replace("\n", "\n  ") + "\n" * bool(lines)
        return f"{type(self).__name__}({self.extra_repr()}{inside})"


def _converted(x: Tensor, dtype: DType) -> Tensor:
    """A parameter must stay finite. A buffer may be a mask, for which infinity serves as well."""
    if not isinstance(x, Parameter) or x._is_blank() or context.is_recording():
        return x.astype(dtype)
    new = stored_as(x, dtype)
    try:
        x.device._raise_faults(new)
    except DTypeError:
        raise DTypeError(
            f"the parameter {x.name!r} has a value that does not fit in {dtype}"
        ) from None
    return new


def _parameters_in(container: Any, holder: Module) -> Iterator[Tensor]:
    """At any depth. A module that has the holder inside it is a reference to a parent."""
    pending, seen = [container], set[int]()
    while pending:
        if isinstance(item := pending.pop(), Parameter):
            yield item
        elif isinstance(item, Module):
            if all(module is not holder for _, module in item._walk()):
                for _, module in item._walk():
                    yield from module._members(Parameter).values()
        elif isinstance(item, list | tuple | dict | set) and id(item) not in seen:
            seen.add(id(item))
            pending += item.values() if isinstance(item, dict) else item


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _first_names(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, value in named.items():
        first.setdefault(id(value), (name, value))
    return iter(first.values())
