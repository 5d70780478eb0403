"""The base class of optimizers: parameter groups, per-parameter state and state dicts."""

from __future__ import annotations

import functools
import itertools
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from types import MappingProxyType
from typing import Any

import numpy as np

from polytape._base.dtypes import common, float32, int32, is_half, kind, real_dtype
from polytape._base.dtypes import widened as wide_dtype
from polytape._base.errors import ArgumentError, DTypeError, GradientError, RecordingError
from polytape._base.versioned import VersionedDict, VersionedList
from polytape._ops.arguments import unwrap_scalar
from polytape._ops.creation import asarray
from polytape._tensor import context
from polytape._tensor.restore import assign_all, check_keys
from polytape._tensor.tensor import Tensor
from polytape.optim._device_scalar import DeviceScalar
from polytape.optim._master_weights import (
    Float32State,
    MasterWeight,
    call_on_parameters,
    float32_copies,
    step_on_float32_copies,
)
from polytape.optim._resume import ResumeState

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]
Options = Mapping[str, Any]
State = MutableMapping[str, Any]

_MASTER_KEY = "master_weight"


class ParamGroup(context.Stateful, UserDict[str, Any]):
    """Parameters and their options. Setting any option but `lr` makes `jit` record again."""

    def __init__(self, optimizer: Optimizer, params: list[Tensor], options: Options) -> None:
        self.data = VersionedDict({**options, "params": VersionedList(params)})
        self._optimizer = optimizer
        dtype = real_dtype(common([float32, *(p.dtype for p in params)], ()))
        self._lr = DeviceScalar("lr", float(options["lr"]), dtype, params[0].device)

    def __getitem__(self, name: str) -> Any:
        if name == "params" and (copies := float32_copies(self._optimizer._masters)):
            return [copies.get(parameter, parameter) for parameter in self.data[name]]
        return self._lr.get() if name == "lr" else self.data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        value = value if name == "params" or isinstance(value, Tensor) else _plain(value)
        if name == "lr":
            if not isinstance(value, Tensor):
                check_numbers({name: value}, name)
            return self._lr.set(value if isinstance(value, Tensor) else float(value))
        if context.recording.get() is not None:
            raise RecordingError(f"only lr can be set inside a jit function, not {name!r}")
        self._optimizer._check_options({**self.data, name: value})
        if name not in self.data or name == "params" or repr(self.data[name]) != repr(value):
            self.data[name] = value
            self._optimizer._make_state(self)

    def copy(self) -> Any:
        return dict(self)

    def __repr__(self) -> str:
        return repr({**self, "params": [p.name or str(p.spec) for p in self["params"]]})


def _plain(option: Any) -> Any:
    """Convert NumPy scalars to Python's, since a float64 would promote the whole update."""
    if isinstance(option, np.ndarray) and option.shape == (2,):  # This is how `betas` can arrive.
        return tuple(option.tolist())
    return (
        type(option)(map(unwrap_scalar, option))
        if type(option) in (tuple, list)
        else unwrap_scalar(option)
    )


def _plain_options(options: Options) -> dict[str, Any]:
    return {name: x if name == "params" else _plain(x) for name, x in options.items()}


def check_numbers(options: Options, *names: str) -> None:
    for name in names:
        if not isinstance(value := unwrap_scalar(options[name]), int | float):
            raise DTypeError(f"{name} must be a number, not {value!r}")
        if not value >= 0:
            raise ArgumentError(f"{name} cannot be negative, but is {value}")


class Optimizer(context.Stateful):
    """The base class of optimizers.

    All state is created with the optimizer, so that `jit` can record the first step like any other.
    A group's `"lr"` is a scalar on the device: setting it costs one small write, and inside a `jit`
    function it is a tensor. Setting any other option makes `jit` record again.

    Each float16 or bfloat16 parameter has a float32 master weight, which is updated and then
    rounded into the parameter. Its other state is float32 too. A value that you assign or load into
    the parameter replaces the master weight in each element that differs.

    To write your own optimizer, pass `lr` and your other options to this constructor, put tensors
    into the existing dicts `self.state[parameter]`, and override `step` under `no_grad`. Inside
    `step`, `param_groups` and `state` hold the master weights and float32 gradients. Take the
    parameters from there, since writing a half-precision one through another reference raises.

    Args:
        params: Leaf tensors, or dicts that each hold "params" and that group's options.
        defaults: The options for groups that do not set their own. It must include "lr".

    Attributes:
        param_groups: A list with a dict-like object for each group.

    Example:
        >>> class SignSGD(pt.optim.Optimizer):
        ...     def __init__(self, params, lr):
        ...         super().__init__(params, {"lr": lr})
        ...
        ...     @pt.no_grad()
        ...     def step(self):
        ...         for group in self.param_groups:
        ...             for p in group["params"]:
        ...                 p -= group["lr"] * pt.sign(p.grad)
        >>> w = nn.Parameter([2.0])
        >>> optimizer = SignSGD([w], lr=0.5)
        >>> (w * w).sum().backward()
        >>> optimizer.step()
        >>> w.tolist()
        [1.5]
    """

    _supports_complex = True

    def __init__(self, params: Params, defaults: Options) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise DTypeError(
                "an optimizer takes an iterable of tensors, such as model.parameters()"
            )
        self.defaults = _plain_options(defaults)
        self.param_groups: list[ParamGroup] = VersionedList()
        self._state: dict[Tensor, State] = VersionedDict()
        self._masters: dict[Tensor, MasterWeight] = VersionedDict()
        self._resume_state = ResumeState()
        given: list[Any] = list(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    @property
    def state(self) -> Mapping[Tensor, State]:
        """A mapping from each parameter to the dict of its state."""
        if copies := float32_copies(self._masters):
            copied = {copies.get(p, p): param_state for p, param_state in self._state.items()}
            return MappingProxyType(copied)
        return MappingProxyType(self._state)

    def add_param_group(self, param_group: Options) -> None:
        """Add a group: a dict of "params" and any options that override the defaults."""
        context.refuse_recording("an optimizer")
        given = param_group.get("params", ())
        params = [given] if isinstance(given, Tensor) else list(given)
        if not params:
            raise ArgumentError("the optimizer got no parameters")
        if not all(isinstance(p, Tensor) and not (p.grad_node and p.requires_grad) for p in params):
            raise DTypeError("an optimizer takes leaf tensors, such as those of model.parameters()")
        if not self._supports_complex and any(kind(p.dtype) == "c" for p in params):
            raise DTypeError(
                f"{type(self).__name__} does not support complex parameters: train their real and "
                "imaginary parts"
            )
        if len(set(params)) < len(params) or any(p in self._state for p in params):
            raise ArgumentError("a parameter was given to the optimizer twice")
        options = {**self.defaults, **_plain_options(param_group)}
        self._check_options(options)
        group = ParamGroup(self, params, options)
        self.param_groups.append(group)
        self._make_state(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set the gradients to None or, with `set_to_none=False`, fill existing ones with zeros."""
        call_on_parameters(self._masters, lambda: self._zero_grad(set_to_none), updates=False)

    def _zero_grad(self, set_to_none: bool) -> None:
        for parameter in (p for group in self.param_groups for p in group.data["params"]):
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.detach().assign(0)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient.

        Args:
            closure: A function to call first. It computes the gradients and returns the loss.

        Returns:
            The closure's result, or None.

        Raises:
            GradientError: If no trainable parameter has a gradient. This happens before
                `backward()`, and after `Module.to` has replaced the parameters.
        """
        loss = None if closure is None else closure()
        call_on_parameters(self._masters, self._step, updates=True)
        return loss

    def _step(self) -> None:
        found = [(p, p.grad, group) for group in self.param_groups for p in group["params"]]
        if all(grad is None for _, grad, _ in found) and any(p.requires_grad for p, _, _ in found):
            raise GradientError(
                "step() found no gradients, so it would train nothing. Call it after backward() "
                "and before zero_grad(), and create the optimizer after anything that replaces "
                "parameters, such as Module.to"
            )
        for parameter, grad, _ in found:
            if grad is None and getattr(parameter, "is_replaced", False):
                raise GradientError(
                    f"Module.to has replaced the parameter {parameter.name!r} since the optimizer "
                    "was created, so step() would not train it: create the optimizer afterwards"
                )
        with context.no_grad_or_autocast():
            for parameter, grad, group in found:
                if grad is not None:
                    self._update(parameter, grad, group)

    def _update(self, parameter: Tensor, grad: Tensor, group: ParamGroup) -> None:
        master = self._masters.get(parameter) if self._masters else None
        value = parameter if master is None else master.read()
        grad = grad if master is None else master.widened_grad(grad)
        grad = -grad if group.get("maximize") else grad
        value = self._update_rule(value, grad, group._lr.tensor, self._state[parameter], group)
        if master is None:
            parameter.assign(value)
        else:
            master.write(value)

    def _state_with_master(self, parameter: Tensor) -> dict[str, Any]:
        """Return a parameter's state, including its master weight."""
        master = self._masters.get(parameter)
        return {**self.state[parameter], **({} if master is None else {_MASTER_KEY: master.weight})}

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot of the options and the state, in PyTorch's layout.

        Parameters are identified by their position. A master weight has the key "master_weight".
        A running square above the largest float is stored scaled down, and negative.
        """
        numbers = {parameter: i for i, parameter in enumerate(self.state)}
        return {
            "state": {
                numbers[p]: {
                    n: x.detach() if isinstance(x, Tensor) else x for n, x in param_state.items()
                }
                for p in self.state
                if (param_state := self._state_with_master(p))
            },
            "param_groups": [
                {**group, "params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Options) -> None:
        """Restore the options and the state from a state dict, which may be PyTorch's.

        A parameter without an entry has its state reset. Any other missing key or wrong shape
        raises, and then nothing changes.
        """
        check_keys(state_dict, ("state", "param_groups"))
        saved = self._checked_groups(state_dict["param_groups"])
        numbers = itertools.chain.from_iterable(options["params"] for options in saved)
        check_keys(state_dict["state"], (), set(numbers), "the optimizer's state")
        states, pairs = {}, {}
        for group, options in zip(self.param_groups, saved, strict=True):
            for parameter, number in zip(group["params"], options["params"], strict=True):
                states[parameter] = param_state = self._with_initial_state(parameter, options)
                kept, weight = _split_master(state_dict["state"].get(number))
                if (master := self._masters.get(parameter)) is not None:
                    weight = np.zeros(*master.weight.spec) if weight is None else weight
                    pairs[f"state.{number}.{_MASTER_KEY}"] = master.weight, weight
                given = self._checked_state(kept, param_state, options, number)
                for name, value in given.items():
                    if isinstance(param_state.get(name), Tensor):
                        pairs[f"state.{number}.{name}"] = param_state[name], value
                    else:
                        array = hasattr(value, "__array__")
                        param_state[name] = (
                            asarray(value, device=parameter.device) if array else value
                        )
        assign_all(pairs)
        self._resume_state.on_optimizer_loaded(self.param_groups, saved)
        for group, options in zip(self.param_groups, saved, strict=True):
            if "initial_lr" not in options:
                group.pop("initial_lr", None)
            group["lr"] = options["lr"]
            changes = {name: x for name, x in options.items() if name not in ("params", "lr")}
            group.data.update(changes)
        for parameter, param_state in states.items():
            self.state[parameter].update(param_state)

    def _checked_groups(self, saved: Any) -> list[dict[str, Any]]:
        if not isinstance(saved, list | tuple) or len(saved) != len(self.param_groups):
            raise ArgumentError(f"param_groups must be a list of {len(self.param_groups)} groups")
        needed = ["params", *(n for n, x in self.defaults.items() if not isinstance(x, bool))]
        found = []
        for i, (group, options) in enumerate(zip(self.param_groups, saved, strict=True)):
            check_keys(options, needed, options, f"the parameter group {i}")
            if (count := len(options["params"])) != len(group["params"]):
                raise ArgumentError(
                    f"parameter group {i} has {len(group['params'])} parameters, but the saved one "
                    f"has {count}"
                )
            kept = {name: x for name, x in group.data.items() if name != "initial_lr"}
            self._check_options(merged := kept | _plain_options(options))
            found.append(merged)
        return found

    def _checked_state(
        self, saved: Any, param_state: State, options: Options, number: int
    ) -> Options:
        """Validate saved state. PyTorch saves none before a parameter's first step, so reset it."""
        initial = self._initial_state(options)
        if not saved:
            tensors = {name: x for name, x in param_state.items() if isinstance(x, Tensor)}
            return {name: np.full(x.shape, initial.get(name, 0)) for name, x in tensors.items()}
        check_keys(saved, initial or param_state, saved, f"the state of the parameter {number}")
        return saved

    def _with_initial_state(self, parameter: Tensor, options: Options) -> State:
        """Return a parameter's state, plus new tensors for whatever these options also need."""
        state = dict(self.state.get(parameter, {}))
        for name, value in self._initial_state(options).items():
            if name not in state:
                shape, dtype = ((), int32) if name == "step" else parameter.spec
                array = np.full(shape, value, wide_dtype(dtype))
                state[name] = asarray(array, device=parameter.device)
                state[name].name = f"{parameter.name or 'state'}.{name}"
        return state

    def _make_state(self, group: ParamGroup) -> None:
        for parameter in group["params"]:
            if is_half(parameter.dtype) and parameter not in self._masters:
                self._masters[parameter] = MasterWeight(parameter)
                self._state[parameter] = Float32State()
                if type(self).step is not Optimizer.step:
                    vars(self)["step"] = functools.partial(
                        step_on_float32_copies, self, self._masters
                    )
            param_state = self._state.setdefault(parameter, VersionedDict())
            param_state.update(self._with_initial_state(parameter, group.data))

    def _check_options(self, options: Options) -> None:
        check_keys(options, ["lr"], options, "a parameter group")
        check_numbers(options, *options.keys() & {"lr", "eps", "momentum", "weight_decay"})

    def _initial_state(self, options: Options) -> dict[str, float]:
        """Return the initial values. "step" is a scalar, and the rest match the parameter."""
        return {}

    def _update_rule(
        self, value: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options
    ) -> Tensor:
        """Update a parameter's state, and return its value after one step."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")


def _split_master(saved: Any) -> tuple[Any, Any]:
    """Split a parameter's saved state into the rest and the master weight, if there is one."""
    if not isinstance(saved, Mapping):
        return saved, None
    return {name: x for name, x in saved.items() if name != _MASTER_KEY}, saved.get(_MASTER_KEY)


def add_weight_decay(grad: Tensor, value: Tensor, options: Options) -> Tensor:
    """Return the gradient plus that of the L2 penalty."""
    return grad + value * options["weight_decay"] if options["weight_decay"] else grad
