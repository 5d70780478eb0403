"""Recurrent layers, which are a `scan` over the steps, and their cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polytape._base.dtypes import kind
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._engine.engine import Engine
from polytape._ops.arguments import check_choice
from polytape._ops.checks import check_range
from polytape._ops.control.functions import scan
from polytape._ops.creation import engine_of, zeros
from polytape._ops.data_types import result_type
from polytape._ops.elementwise.comparison import where
from polytape._ops.nn.dropout import as_probability
from polytape._ops.ranges import iota
from polytape._ops.shape.manipulation import concat, stack, unstack
from polytape._ops.shape.views import moveaxis
from polytape._tensor.dispatch import as_tensors
from polytape._tensor.replicas import current_replicas
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._layer import Factory, Layer

State = list[Tensor]  # h, and for an LSTM also c.


class _Weights(NamedTuple):
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None


class _Recurrent(Layer):
    """The base of all recurrent layers and cells. `_next_state` is a subclass's update rule."""

    _gates = _states = 1
    input_size: int
    hidden_size: int
    proj_size = 0

    def _next_state(self, input_gates: Tensor, hidden_gates: Tensor, state: State) -> State:
        raise NotImplementedError

    def _set_sizes(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self._store_sizes(input_size=input_size)
        self._store_sizes(1, hidden_size=hidden_size)
        self.bias = bias

    @property
    def _widths(self) -> list[int]:
        return [self.proj_size or self.hidden_size, self.hidden_size][: self._states]

    def _add_weights(self, make: Factory, suffix: str, inputs: int) -> None:
        rows = self._gates * self.hidden_size
        bias = (rows,) if self.bias else None
        projection = (self.proj_size, self.hidden_size) if self.proj_size else None
        shapes = [(rows, inputs), (rows, self._widths[0]), bias, bias, projection]
        for name, shape in zip(_Weights._fields, shapes, strict=True):
            if shape is not None:
                setattr(self, name + suffix, make.uniform(shape, self.hidden_size))

    def _weights(self, suffix: str) -> _Weights:
        return _Weights._make(getattr(self, name + suffix, None) for name in _Weights._fields)

    def _split(self, gates: Tensor) -> Sequence[Tensor]:
        return unstack(gates.reshape(*gates.shape[:-1], self._gates, self.hidden_size), axis=-2)

    def _step(self, input_gates: Tensor, state: State, weights: _Weights) -> State:
        h, *rest = self._next_state(
            input_gates, F.linear(state[0], weights.weight_hh, weights.bias_hh), state
        )
        return [h if weights.weight_hr is None else F.linear(h, weights.weight_hr), *rest]

    def _input(self, input: ArrayLike, rank: int) -> Tensor:
        x = self._as_tensors(input)[0]
        if x.ndim not in (rank - 1, rank) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__}: the input must have {rank - 1} or {rank} axes and "
                f"{self.input_size} features, not {x.shape}"
            )
        return x

    def _initial_state(self, hx: Any, x: Tensor, batch_shape: tuple[int, ...]) -> State:
        name, shapes = type(self).__name__, [(*batch_shape, width) for width in self._widths]
        if hx is None:
            return [zeros(shape, dtype=x.dtype, device=engine_of(x)) for shape in shapes]
        if self._states > 1 and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise DTypeError(f"{name}: the state must be a pair (h, c), not {type(hx).__name__}")
        state = as_tensors(x, *(hx if self._states > 1 else [hx]))[1:]
        for part, shape in zip(state, shapes, strict=True):
            if part.shape != shape:
                raise ShapeError(f"{name}: the state must be {shape}, not {part.shape}")
        return state

    def _public_state(self, state: State) -> Any:
        return tuple(state) if self._states > 1 else state[0]


class _ElmanUpdate(_Recurrent):
    def _set_nonlinearity(self, nonlinearity: str) -> None:
        check_choice(nonlinearity, ("tanh", "relu"), f"{type(self).__name__}: nonlinearity")
        self.nonlinearity = nonlinearity

    def _next_state(self, input_gates: Tensor, hidden_gates: Tensor, state: State) -> State:
        return [getattr(F, self.nonlinearity)(input_gates + hidden_gates)]


class _LSTMUpdate(_Recurrent):
    _gates, _states = 4, 2

    def _next_state(self, input_gates: Tensor, hidden_gates: Tensor, state: State) -> State:
        input_gate, forget_gate, candidate, output_gate = self._split(input_gates + hidden_gates)
        c = F.sigmoid(forget_gate) * state[1] + F.sigmoid(input_gate) * F.tanh(candidate)
        return [F.sigmoid(output_gate) * F.tanh(c), c]


class _GRUUpdate(_Recurrent):
    _gates = 3

    def _next_state(self, input_gates: Tensor, hidden_gates: Tensor, state: State) -> State:
        x, h = self._split(input_gates), self._split(hidden_gates)
        reset, update = F.sigmoid(x[0] + h[0]), F.sigmoid(x[1] + h[1])
        candidate = F.tanh(x[2] + reset * h[2])
        return [candidate + update * (state[0] - candidate)]


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self._add_weights(Factory(device, dtype), "", input_size)

    def forward(self, input: ArrayLike, hx: Any = None) -> Any:
        """Return the next state for an (N, input_size) input. `hx` defaults to zeros."""
        x, weights = self._input(input, 2), self._weights("")
        input_gates = F.linear(x, weights.weight_ih, weights.bias_ih)
        return self._public_state(
            self._step(input_gates, self._initial_state(hx, x, x.shape[:-1]), weights)
        )


class _Stack(_Recurrent):
    num_layers: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_sizes(input_size, hidden_size, bias)
        self._store_sizes(1, num_layers=num_layers)
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.dropout = as_probability(dropout, f"{type(self).__name__}: dropout")
        make, width = Factory(device, dtype), input_size
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_weights(make, suffix, width)
            width = self._widths[0] * (2 if bidirectional else 1)

    def flatten_parameters(self) -> None:
        """Do nothing. This exists so that code written for PyTorch runs unchanged."""

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def forward(
        self, input: ArrayLike, hx: Any = None, lengths: ArrayLike | None = None
    ) -> tuple[Tensor, Any]:
        """Return the last layer's h at every step, and each layer's final state.

        Args:
            input: A sequence. The batch axis may be left out.
            hx: The initial h, of shape (num_layers * directions, N, features), or for an LSTM the
                pair (h, c). It defaults to zeros.
            lengths: The number of steps of each sequence, of shape (N,). The padding after them
                has no effect, and its outputs are zero, as with PyTorch's packed sequences.
        """
        x = self._input(input, 3)
        time_axis = int(self.batch_first and x.ndim == 3)
        if x.ndim == 3 and not time_axis and (replicas := current_replicas()) is not None:
            replicas.check_time_first(x.shape, type(self).__name__)
        if x.shape[time_axis] < 1:
            raise ShapeError(f"{type(self).__name__}: the input {x.shape} has no steps")
        x, count = moveaxis(x, time_axis, 0), self.num_layers * len(self._suffixes(0))
        starts = zip(
            *map(unstack, self._initial_state(hx, x, (count, *x.shape[1:-1]))), strict=True
        )
        finals, mask = [], None if lengths is None else self._step_mask(x, lengths)
        x = x if mask is None else where(mask, x, 0)
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer else x
            directions = [
                self._run_direction(x, list(next(starts)), suffix, mask)
                for suffix in self._suffixes(layer)
            ]
            x = concat([outputs for outputs, _ in directions], axis=-1)
            finals += [state for _, state in directions]
        return moveaxis(x, 0, time_axis), self._public_state(
            [*map(stack, zip(*finals, strict=True))]
        )

    def _step_mask(self, x: Tensor, given: ArrayLike) -> Tensor:
        """Return whether each sequence has each step, in a shape that broadcasts to `x`."""
        name, lengths = type(self).__name__, as_tensors(x, given)[1]
        if kind(lengths.dtype) not in "ui":
            raise DTypeError(f"{name}: the lengths must be integers, not {lengths.dtype}")
        if lengths.shape != x.shape[1:-1]:
            raise ShapeError(f"{name}: the lengths must be {x.shape[1:-1]}, not {lengths.shape}")
        message = f"{name}: a length must be from 0 to the number of steps"
        check_range(lengths, low=0, high=x.shape[0], error=ArgumentError, message=message)
        steps = iota((x.shape[0], *(1,) * (x.ndim - 1)), 0, x)
        return steps < lengths.astype(steps.dtype)[..., None]

    def _run_direction(
        self, x: Tensor, state: State, suffix: str, mask: Tensor | None
    ) -> tuple[Tensor, State]:
        """Run one layer in one direction. One matmul projects the inputs of all steps at once."""
        weights = self._weights(suffix)
        gates = F.linear(x, weights.weight_ih, weights.bias_ih)
        # Under autocast the gates are narrower than the state, and the two may promote.
        dtype = result_type(gates, *state)
        state = [part.astype(dtype, copy=False) for part in state]

        def step(state: State, given: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
            (input_gates, is_inside), old = given, state
            state = [x.astype(dtype, copy=False) for x in self._step(input_gates, old, weights)]
            if is_inside is not None:
                state = [where(is_inside, *pair) for pair in zip(state, old, strict=True)]
            return state, state[0]

        state, outputs = scan(step, state, (gates, mask), reverse=suffix.endswith("reverse"))
        return outputs if mask is None else where(mask, outputs, 0), state


class RNN(_Stack, _ElmanUpdate):
    """A multi-layer Elman RNN over an (L, N, input_size) sequence.

    `nonlinearity` is "tanh" or "relu", and the other arguments are those of `LSTM`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        common = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(*common, device=device, dtype=dtype)


class LSTM(_Stack, _LSTMUpdate):
    """A multi-layer LSTM over an (L, N, input_size) sequence.

    The steps are a `scan`, so `jit` compiles one of them for any length. For a batch of padded
    sequences, pass their `lengths` to the call.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of the state.
        num_layers: The number of stacked layers.
        bias: Whether to learn biases.
        batch_first: Use the layout (N, L, features) for the input and the output.
        dropout: The dropout probability between layers.
        bidirectional: Also run backward in time, and concatenate the two outputs.
        proj_size: If positive, project h to this many features.

    Example:
        >>> output, (h, c) = nn.LSTM(4, 8, batch_first=True)(pt.ones((2, 5, 4)))
        >>> output.shape, h.shape
        ((2, 5, 8), (1, 2, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self._store_sizes(proj_size=proj_size)
        if proj_size and proj_size >= hidden_size:
            raise ArgumentError(
                f"LSTM: proj_size {proj_size} must be less than hidden_size {hidden_size}"
            )
        common = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(*common, device=device, dtype=dtype)


class GRU(_Stack, _GRUUpdate):
    """A multi-layer GRU. The arguments are those of `LSTM`, without `proj_size`."""


class RNNCell(_Cell, _ElmanUpdate):
    """One step of an Elman RNN, with a "tanh" or "relu" nonlinearity."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class LSTMCell(_Cell, _LSTMUpdate):
    """One step of an LSTM. Its state is the pair (h, c)."""


class GRUCell(_Cell, _GRUUpdate):
    """One step of a gated recurrent unit."""
