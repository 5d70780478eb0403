"""`Module` and `Parameter`: a tree of modules with tensors at its leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from polytape._base.dtypes import NAMES, DType, as_dtype, kind
from polytape._base.errors import ArgumentError, DTypeError, RecordingError, UnknownNameError
from polytape._base.versioned import own_dict
from polytape._engine.engine import Engine
from polytape._ops.linalg.quantized import Quantized
from polytape._runtime.storage import Storage, storage_of
from polytape._tensor import context, lost_writes
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.narrowing import checked_cast
from polytape._tensor.restore import assign_all, check_keys
from polytape._tensor.tensor import ArrayLike, Tensor

MAX_DEPTH = 100  # The nesting limit. Each level takes a few frames of Python's stack.


class Parameter(Tensor):
    """A tensor that is trained. Assigning one to a module's attribute registers it.

    Args:
        data: The initial value.
        requires_grad: Pass False to freeze the parameter.

    Example:
        >>> layer = nn.Linear(2, 2)
        >>> layer.scale = nn.Parameter(pt.ones(2))
        >>> [name for name, _ in layer.named_parameters()]
        ['weight', 'bias', 'scale']
    """

    __slots__ = ("_uninitialized_version", "is_replaced")

    def __init__(self, data: ArrayLike, requires_grad: bool = True) -> None:
        context.refuse_recording("a parameter")
        tensor = as_tensor(data)
        super().__init__(tensor.spec, tensor.impl)
        self.requires_grad = requires_grad
        self.is_replaced = False  # Set by `Module.to`, so that an older optimizer can raise.
        self._uninitialized_version: int | None = None

    def __copy__(self) -> Parameter:
        return self._with_data(self)

    def _mark_uninitialized(self) -> Parameter:
        """Note that the contents are arbitrary until the next write, as after `skip_init`."""
        self._uninitialized_version = storage_of(self).version
        return self

    def _is_uninitialized(self) -> bool:
        return isinstance(self.impl, Storage) and self.impl.version == self._uninitialized_version

    def _with_data(self, data: Tensor) -> Parameter:
        new = Parameter(data, self.is_grad_leaf)
        return new._mark_uninitialized() if self._is_uninitialized() else new


class IncompatibleKeys(NamedTuple):
    """The keys that `load_state_dict` did not find, and those that it did not use."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(context.Stateful):
    """The base class of layers and models. Subclass it and implement `forward`.

    Attributes that are parameters or modules are registered automatically. To hold several, use a
    container such as `ModuleList`: `parameters()` and `state_dict()` raise for parameters that only
    a plain list or dict holds, unless that attribute's name begins with an underscore.

    A module lives on the engine that was current when it was created. Modules can be nested 100
    deep, and none may contain itself or one of its ancestors.

    Example:
        >>> class Residual(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.linear = nn.Linear(4, 4)
        ...
        ...     def forward(self, x):
        ...         return x + self.linear(x)
        >>> Residual()(pt.ones((2, 4))).shape
        (2, 4)
    """

    _training = True
    _buffers: frozenset[str] = frozenset()
    _non_persistent: frozenset[str] = frozenset()
    _revision = 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the module's output. Call the module itself instead of this method."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.recording.get() is not None:
            context.guard_attribute(self, "forward")
            # The recording must not guard what this walk reads.
            with context.setting(context.recording, None):
                self._tensors()  # Names the tensors, for the tape.
        try:
            return self.forward(*args, **kwargs)
        except RecursionError:
            # Raises a clearer error if nesting is the cause. It is too slow for every call.
            self._walk()
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        old = own_dict(self).get(name)
        if isinstance(old, Parameter) and not isinstance(value, Parameter | Quantized | None):
            raise DTypeError(
                f"{type(self).__name__}.{name} is a parameter: set it to an nn.Parameter, or use "
                "assign()"
            )
        if name in self._buffers and value is not None:
            value = as_tensor(value)
        if isinstance(value, Tensor):
            lost_writes.mark_independent(value)
        member = name in self._buffers or isinstance(old, Parameter | Module)
        if value is not old and (member or isinstance(value, Parameter | Module)):
            if context.is_recording() and member and isinstance(old, Tensor):
                raise RecordingError(
                    f"a replay cannot replace {type(self).__name__}.{name}: use assign()"
                )
            self._bump_revision()
        if (log := context.observer()) is not None:
            log.will_set(self, name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        context.guard_attribute(self, name)
        super().__delattr__(name)
        self._buffers -= {name}
        self._bump_revision()

    def _bump_revision(self) -> None:
        """Note that the registered members changed, which invalidates recordings that used them."""
        context.guard_attribute(self, "_revision")
        context.Stateful.__setattr__(self, "_revision", self._revision + 1)

    @property
    def training(self) -> bool:
        """Whether the module is in training mode. `jit` keeps a recording for each mode."""
        context.guard_attribute(self, "_training")
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        self._training = bool(mode)

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and call `train(mode)` on its children. Return self."""
        self.training = mode
        try:
            for child in self.children():
                child.train(mode)
        except RecursionError:
            self._walk()
            raise
        return self

    def eval(self) -> Self:
        """Call `train(False)`, which turns dropout off and makes batch norm use running stats."""
        return self.train(False)

    def _add(self, name: str, value: Any, wanted: type) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise ArgumentError(
                f"{name!r} cannot name a member of {type(self).__name__}: use a string that has no "
                "dot and is not the name of a method"
            )
        if not (value is None or isinstance(value, wanted)):
            raise DTypeError(
                f"{type(self).__name__} takes a {wanted.__name__} as {name!r}, "
                f"and got a {type(value).__name__}"
            )
        setattr(self, name, value)

    def add_module(self, name: str, module: Module | None) -> None:
        """Register a submodule. This is like setting the attribute, but checks the name."""
        self._add(name, module, Module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Register a parameter. This is like setting the attribute, but checks the name."""
        self._add(name, param, Parameter)

    def register_buffer(self, name: str, tensor: ArrayLike | None, persistent: bool = True) -> None:
        """Register a tensor that is part of the module's state but is not trained.

        Args:
            name: The attribute's name.
            tensor: The initial value. Update it later with `assign`.
            persistent: Whether to include it in `state_dict`.
        """
        self._add(name, None if tensor is None else as_tensor(tensor), Tensor)
        self._buffers |= {name}
        self._bump_revision()
        self._non_persistent = (
            self._non_persistent - {name} if persistent else self._non_persistent | {name}
        )

    def _members(self, wanted: type) -> dict[str, Any]:
        found = {name: value for name, value in own_dict(self).items() if isinstance(value, wanted)}
        if (log := context.observer()) is not None:
            log.guard_attribute(self, "_revision")
            for member in found.values():
                log.use(member)
        return found

    def _walk(self, prefix: str = "") -> list[tuple[str, Module]]:
        """List the modules depth-first. A shared module appears under each of its names."""
        found, stack = [], [(prefix, self, 0)]
        while stack:
            path, module, depth = stack.pop()
            if depth > MAX_DEPTH:
                raise ArgumentError(
                    f"the modules in {type(self).__name__} are nested more than {MAX_DEPTH} deep, "
                    f"or one contains itself, starting at {path[:40]!r}: for a long chain, use one "
                    "Sequential"
                ) from None
            found.append((path, module))
            for name, child in reversed(module._members(Module).items()):
                stack.append((_dotted(path, name), child, depth + 1))
        return found

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Iterate over the distinct direct submodules, with their names."""
        return _deduplicate(self._members(Module))

    def children(self) -> Iterator[Module]:
        """Iterate over the distinct direct submodules."""
        return (child for _, child in self.named_children())

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Iterate over this module and its distinct descendants, with their dotted names."""
        return _deduplicate(dict(self._walk(prefix)))

    def modules(self) -> Iterator[Module]:
        """Iterate over this module and its distinct descendants."""
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> Module:
        """Return the submodule with a dotted name, such as "encoder.0"."""
        found: Any = self
        for name in str(target).split(".") if target != "" else ():
            if not isinstance(found := own_dict(found).get(name), Module):
                raise UnknownNameError(f"{type(self).__name__} has no module called {target!r}")
        return found

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every submodule, children first, and then on this module. Return self."""
        self._walk()  # Raises if the nesting is too deep for recursion.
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
                key = _dotted(prefix, name)
                tensor.name = tensor.name or (key if recurse else None)
                if not (saved and name in module._non_persistent):
                    found[key] = tensor
        return found

    def _check_registered(self, own: Mapping[str, Tensor]) -> None:
        """Raise for parameters held only by a plain container, which would never be trained."""
        known = set(map(id, own.values()))
        for prefix, module in self._walk():
            for name, value in own_dict(module).items():
                if name.startswith("_") or not isinstance(value, list | tuple | dict | set):
                    continue
                if any(id(x) not in known for x in _parameters_in(value, self)):
                    raise ArgumentError(
                        f"{type(self).__name__}.{_dotted(prefix, name)} is a plain "
                        f"{type(value).__name__}, so the parameters in it would be neither trained "
                        "nor saved: use nn.ModuleList, ModuleDict, ParameterList or ParameterDict. "
                        "To keep them out, begin its name with an underscore"
                    )

    def named_parameters(self, *, recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Iterate over the parameters with their dotted names. A shared one appears once."""
        tensors = self._tensors(recurse=recurse)
        if recurse:
            self._check_registered(tensors)
        return ((name, x) for name, x in _deduplicate(tensors) if isinstance(x, Parameter))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Iterate over the distinct parameters, including those of submodules if `recurse`."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, *, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Iterate over the distinct buffers, with their dotted names."""
        found = _deduplicate(self._tensors(recurse=recurse))
        return ((name, x) for name, x in found if not isinstance(x, Parameter))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Iterate over the distinct buffers, including those of submodules if `recurse`."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def zero_grad(self) -> None:
        """Set the gradients of all parameters to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze all parameters. Return self."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move the module to an engine, cast its floating-point tensors, or both. Return self.

        The parameters are replaced by new objects, so create the optimizer afterwards.

        Args:
            device: An engine. A dtype may be given in its place, as in `model.to(pt.float16)`.
            dtype: A floating-point dtype. Quantized weights stay packed.

        Raises:
            DTypeError: If a parameter would overflow `dtype`. The module is then unchanged.

        Example:
            >>> nn.Linear(2, 2).to(pt.float16).weight.dtype
            dtype('float16')
        """
        if isinstance(device, str) and device not in NAMES:
            raise DTypeError(f"Module.to takes a dtype or an engine, such as Engine({device!r})")
        if dtype is None and not isinstance(device, Engine):
            device, dtype = None, device
        if dtype is not None and kind(dtype := as_dtype(dtype)) != "f":
            raise DTypeError(f"Module.to converts only to floating-point dtypes, not to {dtype}")

        quantized = [module for module in self.modules() if isinstance(module, Quantized)]
        packed = {id(part) for weight in quantized for part in weight.parts()}

        def moved(x: Tensor) -> Tensor:
            stays = dtype is None or kind(x.dtype) != "f" or id(x) in packed
            new = x if stays or x.dtype == dtype else _cast_checked(x, dtype)
            new = new if device is None else new.to(device)
            if isinstance(x, Parameter) and new is not x:
                return x._with_data(new)
            return new

        with context.no_grad():
            new = {id(x): moved(x) for _, x in _deduplicate(self._tensors())}
        for module in self.modules():
            for name, tensor in module._own_tensors().items():
                setattr(module, name, new[id(tensor)])
                if isinstance(tensor, Parameter) and new[id(tensor)] is not tensor:
                    tensor.is_replaced = tensor.requires_grad
        for weight in quantized if dtype is not None else ():
            weight.dtype = dtype
            weight._bump_revision()
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Return a snapshot of the parameters and persistent buffers, by dotted name.

        The values are copies: training does not change them, and writing to them does not change
        the module. Overrides of this method in submodules are not called.
        """
        tensors = self._tensors(saved=True)
        self._check_registered(tensors)
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def load_state_dict(
        self, state_dict: Mapping[str, ArrayLike], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy values into the parameters and buffers. If anything is wrong, nothing changes.

        Args:
            state_dict: Tensors, arrays or PyTorch tensors, by dotted name.
            strict: Whether the keys must match those of `state_dict()` exactly.

        Returns:
            A named tuple of `missing_keys` and `unexpected_keys`.

        Raises:
            ArgumentError: If `strict` is set and a key is missing or unexpected.
            ShapeError: If a value has the wrong shape.
            DTypeError: If converting a value would lose more than a float's rounding, such as a
                fraction or an imaginary part.

        Example:
            >>> nn.Linear(2, 2).load_state_dict({"bias": [0.0, 1.0]}, strict=False)
            IncompatibleKeys(missing_keys=['weight'], unexpected_keys=[])
        """
        own = self._tensors(saved=True)
        check_keys(state_dict, own if strict else (), None if strict else state_dict)
        assign_all({name: (x, state_dict[name]) for name, x in own.items() if name in state_dict})
        return IncompatibleKeys(
            [name for name in own if name not in state_dict],
            [name for name in state_dict if name not in own],
        )

    def extra_repr(self) -> str:
        """Return the options that `repr` shows. A subclass may override this."""
        return ""

    def __getstate__(self) -> dict[str, Any]:
        self._walk()  # Raises if the nesting is too deep for `copy.deepcopy`.
        return own_dict(self)

    def __repr__(self) -> str:
        self._walk()  # Raises if the nesting is too deep for recursion.
        lines = [f"\n({name}): {child!r}" for name, child in self._members(Module).items()]
        inside = "".join(lines).replace("\n", "\n  ") + "\n" if lines else ""
        return f"{type(self).__name__}({self.extra_repr()}{inside})"


def _cast_checked(x: Tensor, dtype: DType) -> Tensor:
    """Cast a tensor, raising if a parameter overflows. A buffer may, since it can be a mask."""
    if not isinstance(x, Parameter) or x._is_uninitialized() or context.is_recording():
        return x.astype(dtype)
    new = checked_cast(x, dtype)
    try:
        x.device.context.raise_device_errors(new)
    except DTypeError:
        raise DTypeError(
            f"the parameter {x.name!r} has a value that does not fit in {dtype}"
        ) from None
    return new


def _parameters_in(container: Any, owner: Module) -> Iterator[Tensor]:
    """Yield the parameters in nested containers, skipping modules that are ancestors of `owner`."""
    pending, seen = [container], set[int]()
    while pending:
        if isinstance(item := pending.pop(), Parameter):
            yield item
        elif isinstance(item, Module):
            if all(module is not owner for _, module in item._walk()):
                for _, module in item._walk():
                    yield from module._members(Parameter).values()
        elif isinstance(item, list | tuple | dict | set) and id(item) not in seen:
            seen.add(id(item))
            pending += item.values() if isinstance(item, dict) else item


def _dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _deduplicate(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each distinct value under the first of its names."""
    first: dict[int, tuple[str, Any]] = {}
    for name, value in named.items():
        first.setdefault(id(value), (name, value))
    return iter(first.values())
