"""What optimizers share: groups of parameters, their state, and a learning rate on the device."""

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
from polytape._ops.arguments import unboxed
from polytape._ops.creation import asarray
from polytape._tensor import context
from polytape._tensor.restore import assign_all, check_keys
from polytape._tensor.tensor import Tensor
from polytape.optim._dial import Dial
from polytape.optim._master import (
    Float32State,
    MasterWeight,
    float32_copies,
    on_parameters,
    step_on_float32_copies,
)
from polytape.optim._resuming import Resumption

Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]
Options = Mapping[str, Any]
State = MutableMapping[str, Any]

_MASTER = "master_weight"  # Its key in a state dict.


class Group(context.Stateful, UserDict[str, Any]):
    """Parameters and their options. Setting `lr` is one write; any other option records anew."""

    def __init__(self, optimizer: Optimizer, params: list[Tensor], options: Options) -> None:
        self.data = VersionedDict({**options, "params": VersionedList(params)})
        self._optimizer = optimizer
        dtype = real_dtype(common([float32, *(p.dtype for p in params)], ()))
        self._rate = Dial("lr", float(options["lr"]), dtype, params[0].device)

    def __getitem__(self, name: str) -> Any:
        if name == "params" and (copies := float32_copies(self._optimizer._masters)):
            return [copies.get(parameter, parameter) for parameter in self.data[name]]
        return self._rate.get() if name == "lr" else self.data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        value = value if name == "params" or isinstance(value, Tensor) else _plain(value)
        if name == "lr":
            if not isinstance(value, Tensor):
                check_numbers({name: value}, name)
            return self._rate.set(value if isinstance(value, Tensor) else float(value))
        if context.recording.get() is not None:
            raise RecordingError(f"only lr can be set inside a jit function, not {name!r}")
        self._optimizer._check({**self.data, name: value})
        if name not in self.data or name == "params" or repr(self.data[name]) != repr(value):
            self.data[name] = value
            self._optimizer._make_state(self)

    def copy(self) -> Any:
        return dict(self)

    def __repr__(self) -> str:
        return repr({**self, "params": [p.name or str(p.spec) for p in self["params"]]})


def _plain(option: Any) -> Any:
    """With Python's numbers for NumPy's, whose float64 would become the dtype of the update."""
    if isinstance(option, np.ndarray) and option.shape == (2,):  # As `betas` are.
        return tuple(option.tolist())
    return type(option)(map(unboxed, option)) if type(option) in (tuple, list) else unboxed(option)


def _plain_options(options: Options) -> dict[str, Any]:
    return {name: x if name == "params" else _plain(x) for name, x in options.items()}


def check_numbers(options: Options, *names: str) -> None:
    for name in names:
        if not isinstance(value := unboxed(options[name]), int | float):
            raise DTypeError(f"{name} must be a number, not {value!r}")
        if not value >= 0:
            raise ArgumentError(f"{name} cannot be negative, and got {value}")


class Optimizer(context.Stateful):
    """All state is made with the optimizer, so that the first step can be recorded like any.

    A subclass passes its options, `lr` among them, fills `state[parameter]`, and overrides `step`.
    In there, `param_groups` and `state` give the master weights of half-precision parameters.
    """

    _takes_complex = True

    def __init__(self, params: Params, defaults: Options) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise DTypeError(
                "an optimizer takes an iterable of tensors, such as model.parameters()"
            )
        self.defaults = _plain_options(defaults)
        self.param_groups: list[Group] = VersionedList()
        self._state: dict[Tensor, State] = VersionedDict()
        self._masters: dict[Tensor, MasterWeight] = VersionedDict()
        self._resumption = Resumption()
        given: list[Any] = list(params)
        for group in given if given and isinstance(given[0], Mapping) else [{"params": given}]:
            self.add_param_group(group)

    @property
    def state(self) -> Mapping[Tensor, State]:
        """A dict for each parameter."""
        if copies := float32_copies(self._masters):
            copied = {copies.get(p, p): own for p, own in self._state.items()}
            return MappingProxyType(copied)
        return MappingProxyType(self._state)

    def add_param_group(self, param_group: Options) -> None:
        """Add the tensors under the key "params", with options that override the defaults."""
        context.refuse_recording("an optimizer")
        given = param_group.get("params", ())
        params = [given] if isinstance(given, Tensor) else list(given)
        if not params:
            raise ArgumentError("the optimizer got no parameters")
        if not all(isinstance(p, Tensor) and not (p._origin and p.requires_grad) for p in params):
            raise DTypeError("an optimizer takes leaf tensors, such as those of model.parameters()")
        if not self._takes_complex and any(kind(p.dtype) == "c" for p in params):
            raise DTypeError(f"{type(self).__name__} takes no complex parameters: train the parts")
        if len(set(params)) < len(params) or any(p in self._state for p in params):
            raise ArgumentError("a parameter was given to the optimizer twice")
        options = {**self.defaults, **_plain_options(param_group)}
        self._check(options)
        self.param_groups.append(group := Group(self, params, options))
        self._make_state(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients or, with `set_to_none=False`, fill those that exist with zeros."""
        on_parameters(self._masters, lambda: self._zero_grad(set_to_none), updates=False)

    def _zero_grad(self, set_to_none: bool) -> None:
        for parameter in (p for group in self.param_groups for p in group.data["params"]):
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.detach().assign(0)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. A closure is called first, for the loss."""
        loss = None if closure is None else closure()
        on_parameters(self._masters, self._step, updates=True)
        return loss

    def _step(self) -> None:
        found = [(p, p.grad, group) for group in self.param_groups for p in group["params"]]
        if all(grad is None for _, grad, _ in found) and any(p.requires_grad for p, _, _ in found):
            raise GradientError(
                "step() found no gradients, and would train nothing: call it after backward() and "
                "before zero_grad(), and make the optimizer after anything that replaces "
                "parameters, such as Module.to"
            )
        for parameter, grad, _ in found:
            if grad is None and getattr(parameter, "_replaced", False):
                raise GradientError(
                    f"Module.to has replaced the parameter {parameter.name!r} since the optimizer "
                    "was made, so step() would not train it: make the optimizer afterwards"
                )
        with context.as_written():
            for parameter, grad, group in found:
                if grad is not None:
                    self._update(parameter, grad, group)

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        master = self._masters.get(parameter) if self._masters else None
        value = parameter if master is None else master.read()
        grad = grad if master is None else master.widened_grad(grad)
        grad = -grad if group.get("maximize") else grad
        value = self._updated(value, grad, group._rate.tensor, self._state[parameter], group)
        if master is None:
            parameter.assign(value)
        else:
            master.write(value)

    def _whole_state(self, parameter: Tensor) -> dict[str, Any]:
        """All that a step keeps for a parameter, with its master weight."""
        master = self._masters.get(parameter)
        return {**self.state[parameter], **({} if master is None else {_MASTER: master.weight})}

    def state_dict(self) -> dict[str, Any]:
        """The options and the state as they are now, with each parameter as its number."""
        numbers = {parameter: i for i, parameter in enumerate(self.state)}
        return {
            "state": {
                numbers[p]: {n: x.detach() if isinstance(x, Tensor) else x for n, x in own.items()}
                for p in self.state
                if (own := self._whole_state(p))
            },
            "param_groups": [
                {**group, "params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Options) -> None:
        """Take options and state. If a key or a shape is wrong, nothing changes."""
        check_keys(state_dict, ("state", "param_groups"))
        saved = self._checked_groups(state_dict["param_groups"])
        numbers = itertools.chain.from_iterable(options["params"] for options in saved)
        check_keys(state_dict["state"], (), set(numbers), "the optimizer's state")
        states, pairs = {}, {}
        for group, options in zip(self.param_groups, saved, strict=True):
            for parameter, number in zip(group["params"], options["params"], strict=True):
                states[parameter] = own = self._completed(parameter, options)
                kept, weight = _without_master(state_dict["state"].get(number))
                if (master := self._masters.get(parameter)) is not None:
                    weight = np.zeros(*master.weight.spec) if weight is None else weight
                    pairs[f"state.{number}.{_MASTER}"] = master.weight, weight
                given = self._checked_state(kept, own, options, number)
                for name, value in given.items():
                    if isinstance(own.get(name), Tensor):
                        pairs[f"state.{number}.{name}"] = own[name], value
                    else:
                        array = hasattr(value, "__array__")
                        own[name] = asarray(value, device=parameter.device) if array else value
        assign_all(pairs)
        self._resumption.optimizer_loads(self.param_groups, saved)
        for group, options in zip(self.param_groups, saved, strict=True):
            if "initial_lr" not in options:
                group.pop("initial_lr", None)
            group["lr"] = options["lr"]
            changes = {name: x for name, x in options.items() if name not in ("params", "lr")}
            group.data.update(changes)
        for parameter, own in states.items():
            self.state[parameter].update(own)

    def _checked_groups(self, saved: Any) -> list[dict[str, Any]]:
        if not isinstance(saved, list | tuple) or len(saved) != len(self.param_groups):
            raise ArgumentError(f"param_groups must be a list of {len(self.param_groups)} groups")
        needed = ["params", *(n for n, x in self.defaults.items() if not isinstance(x, bool))]
        found = []
        for i, (group, options) in enumerate(zip(self.param_groups, saved, strict=True)):
            check_keys(options, needed, options, f"the parameter group {i}")
            if (count := len(options["params"])) != len(group["params"]):
                raise ArgumentError(
                    f"the group {i} has {len(group['params'])} parameters, and got {count}"
                )
            kept = {name: x for name, x in group.data.items() if name != "initial_lr"}
            self._check(merged := kept | _plain_options(options))
            found.append(merged)
        return found

    def _checked_state(self, saved: Any, own: State, options: Options, number: int) -> Options:
        """PyTorch has no state for a parameter that has had no gradient: that starts afresh."""
        initial = self._initial(options)
        if not saved:
            tensors = {name: x for name, x in own.items() if isinstance(x, Tensor)}
            return {name: np.full(x.shape, initial.get(name, 0)) for name, x in tensors.items()}
        check_keys(saved, initial or own, saved, f"the state of the parameter {number}")
        return saved

    def _completed(self, parameter: Tensor, options: Options) -> State:
        """The parameter's state, with what these options need beyond it. Halves get float32."""
        state = dict(self.state.get(parameter, {}))
        for name, value in self._initial(options).items():
            if name not in state:
                shape, dtype = ((), int32) if name == "step" else parameter.spec
                array = np.full(shape, value, wide_dtype(dtype))
                state[name] = asarray(array, device=parameter.device)
                state[name].name = f"{parameter.name or 'state'}.{name}"
        return state

    def _make_state(self, group: Group) -> None:
        for parameter in group["params"]:
            if is_half(parameter.dtype) and parameter not in self._masters:
                self._masters[parameter] = MasterWeight(parameter)
                self._state[parameter] = Float32State()
                if type(self).step is not Optimizer.step:
                    vars(self)["step"] = functools.partial(step_on_float32_copies, self)
            own = self._state.setdefault(parameter, VersionedDict())
            own.update(self._completed(parameter, group.data))

    def _check(self, options: Options) -> None:
        check_keys(options, ["lr"], options, "a parameter group")
        check_numbers(options, *options.keys() & {"lr", "eps", "momentum", "weight_decay"})

    def _initial(self, options: Options) -> dict[str, float]:
        """What is kept for each parameter: `step` is a count, and the rest have its shape."""
        return {}

    def _updated(
        self, value: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options
    ) -> Tensor:
        """A parameter's value after one step, which also updates its state."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")


def _without_master(saved: Any) -> tuple[Any, Any]:
    """A parameter's saved state, and apart from it the master weight, if there is one."""
    if not isinstance(saved, Mapping):
        return saved, None
    return {name: x for name, x in saved.items() if name != _MASTER}, saved.get(_MASTER)


def decayed(grad: Tensor, value: Tensor, options: Options) -> Tensor:
    """The gradient, with that of the weight decay."""
    return grad + value * options["weight_decay"] if options["weight_decay"] else grad
