"""Recurrent layers and their cells. A sequence is unrolled, so its length selects the recording."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._engine.engine import Engine
from polytape._ops.arguments import check_choice
from polytape._ops.creation import engine_of, zeros
from polytape._ops.joining import concat, stack, unstack
from polytape._ops.nn.dropout import as_probability
from polytape._ops.shapes import moveaxis
from polytape._tensor.dispatch import together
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
    """`_advance` takes the gates' shares of the input and of h, and gives the next state."""

    _gates = _states = 1
    input_size: int
    hidden_size: int
    proj_size = 0

    def _advance(self, of_input: Tensor, of_hidden: Tensor, state: State) -> State:
        raise NotImplementedError

    def _set_sizes(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self._sizes(input_size=input_size)
        self._sizes(1, hidden_size=hidden_size)
        self.bias = bias

    @property
    def _widths(self) -> list[int]:
        return [self.proj_size or self.hidden_size, self.hidden_size][: self._states]

    def _add_weights(self, make: Factory, suffix: str, inputs: int) -> None:
        rows = self._gates * self.hidden_size
        shapes = [(rows, inputs), (rows, self._widths[0]), *[(rows,) if self.bias else None] * 2]
        shapes.append((self.proj_size, self.hidden_size) if self.proj_size else None)
        for name, shape in zip(_Weights._fields, shapes, strict=True):
            if shape is not None:
                setattr(self, name + suffix, make.uniform(shape, self.hidden_size))

    def _weights(self, suffix: str) -> _Weights:
        return _Weights._make(getattr(self, name + suffix, None) for name in _Weights._fields)

    def _split(self, gates: Tensor) -> Sequence[Tensor]:
        return unstack(gates.reshape(*gates.shape[:-1], self._gates, self.hidden_size), axis=-2)

    def _step(self, of_input: Tensor, state: State, weights: _Weights) -> State:
        h, *rest = self._advance(
            of_input, F.linear(state[0], weights.weight_hh, weights.bias_hh), state
        )
        return [h if weights.weight_hr is None else F.linear(h, weights.weight_hr), *rest]

    def _input(self, input: ArrayLike, rank: int) -> Tensor:
        x = self._here(input)[0]
        if x.ndim not in (rank - 1, rank) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__}: the input must have {rank - 1} or {rank} axes and "
                f"{self.input_size} features, and is {x.shape}"
            )
        return x

    def _initial(self, hx: Any, x: Tensor, lead: tuple[int, ...]) -> State:
        name, shapes = type(self).__name__, [(*lead, width) for width in self._widths]
        if hx is None:
            return [zeros(shape, dtype=x.dtype, device=engine_of(x)) for shape in shapes]
        if self._states > 1 and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise DTypeError(f"{name}: the state is a pair (h, c), not {type(hx).__name__}")
        state = together(x, *(hx if self._states > 1 else [hx]))[1:]
        for part, shape in zip(state, shapes, strict=True):
            if part.shape != shape:
                raise ShapeError(f"{name}: the state must be {shape}, and is {part.shape}")
        return state

    def _returned(self, state: State) -> Any:
        return tuple(state) if self._states > 1 else state[0]


class _Plain(_Recurrent):
    def _set_nonlinearity(self, nonlinearity: str) -> None:
        check_choice(nonlinearity, ("tanh", "relu"), f"{type(self).__name__}: nonlinearity")
        self.nonlinearity = nonlinearity

    def _advance(self, of_input: Tensor, of_hidden: Tensor, state: State) -> State:
        return [getattr(F, self.nonlinearity)(of_input + of_hidden)]


class _LongShortTerm(_Recurrent):
    _gates, _states = 4, 2

    def _advance(self, of_input: Tensor, of_hidden: Tensor, state: State) -> State:
        write, keep, news, show = self._split(of_input + of_hidden)
        c = F.sigmoid(keep) * state[1] + F.sigmoid(write) * F.tanh(news)
        return [F.sigmoid(show) * F.tanh(c), c]


class _Gated(_Recurrent):
    _gates = 3

    def _advance(self, of_input: Tensor, of_hidden: Tensor, state: State) -> State:
        x, h = self._split(of_input), self._split(of_hidden)
        reset, keep = F.sigmoid(x[0] + h[0]), F.sigmoid(x[1] + h[1])
        news = F.tanh(x[2] + reset * h[2])
        return [news + keep * (state[0] - news)]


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
        """The next state, for an input of (N, input_size)."""
        x, weights = self._input(input, 2), self._weights("")
        of_input = F.linear(x, weights.weight_ih, weights.bias_ih)
        return self._returned(self._step(of_input, self._initial(hx, x, x.shape[:-1]), weights))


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
        self._sizes(1, num_layers=num_layers)
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.dropout = as_probability(dropout, f"{type(self).__name__}: dropout")
        make, width = Factory(device, dtype), input_size
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_weights(make, suffix, width)
            width = self._widths[0] * (1 + bool(bidirectional))

    def flatten_parameters(self) -> None:
        """Does nothing. PyTorch code calls it to lay weights out for cuDNN."""

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + bool(self.bidirectional)]

    def forward(self, input: ArrayLike, hx: Any = None) -> tuple[Tensor, Any]:
        """The last layer's h at each step, and the final state of each layer and direction."""
        x = self._input(input, 3)
        time = int(self.batch_first and x.ndim == 3)
        if x.ndim == 3 and not time and (replicas := current_replicas()) is not None:
            replicas.check_time_first(x.shape, type(self).__name__)
        if not x.shape[time]:
            raise ShapeError(f"{type(self).__name__}: the input {x.shape} has no steps")
        x, count = moveaxis(x, time, 0), self.num_layers * len(self._suffixes(0))
        starts = zip(*map(unstack, self._initial(hx, x, (count, *x.shape[1:-1]))), strict=True)
        finals = []
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer else x
            sweeps = [self._sweep(x, list(next(starts)), way) for way in self._suffixes(layer)]
            x = concat([outputs for outputs, _ in sweeps], axis=-1)
            finals += [state for _, state in sweeps]
        return moveaxis(x, 0, time), self._returned([*map(stack, zip(*finals, strict=True))])

    def _sweep(self, x: Tensor, state: State, suffix: str) -> tuple[Tensor, State]:
        """One product takes in the inputs of all steps, so that each step has only that of h."""
        weights, order = self._weights(suffix), -1 if suffix.endswith("reverse") else 1
        outputs = []
        for of_input in unstack(F.linear(x, weights.weight_ih, weights.bias_ih))[::order]:
            state = self._step(of_input, state, weights)
            outputs.append(state[0])
        return stack(outputs[::order]), state


class RNN(_Stack, _Plain):
    """Layers of `RNNCell` over a sequence of (L, N, input_size)."""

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
        usual = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(*usual, device=device, dtype=dtype)


class LSTM(_Stack, _LongShortTerm):
    """Layers of `LSTMCell` over a sequence of (L, N, input_size). h may be projected."""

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
        self._sizes(proj_size=proj_size)
        if proj_size and proj_size >= hidden_size:
            raise ArgumentError(f"LSTM: proj_size {proj_size} is not below {hidden_size}")
        usual = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(*usual, device=device, dtype=dtype)


class GRU(_Stack, _Gated):
    """Layers of `GRUCell` over a sequence of (L, N, input_size)."""


class RNNCell(_Cell, _Plain):
    """One step: a tanh or a ReLU of linear maps of the input and of h."""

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


class LSTMCell(_Cell, _LongShortTerm):
    """One step of a long short-term memory, whose state is (h, c)."""


class GRUCell(_Cell, _Gated):
    """One step of a gated recurrent unit."""
