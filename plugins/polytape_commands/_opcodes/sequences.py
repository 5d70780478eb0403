"""Embeddings, attention's masks and rotations, and Markov chains."""

import polytape as pt
from polytape import Tensor
from polytape_commands import _markov
from polytape_commands._operands import as_indices, at_least, flat, ranked, shaped
from polytape_commands._table import In, Out, Size, opcode


@opcode(606)
def embedding_forward(indices: In, w: In, out: Out) -> None:
    """out = the rows of w [V,D] at the indices, and zeros for one out of range"""
    rows = as_indices(indices, len(w := ranked(w, 2)))
    found = pt.where((rows < len(w))[..., None], pt.take(w, rows, axis=0, mode="fill"), 0)
    out.flat(found.shape).set(found)


@opcode(607)
def embedding_backward(g: In, indices: In, dw: Out) -> None:
    """dw[indices] += the rows of g"""
    count, width = ranked(dw.old, 2).shape
    rows = as_indices(indices, count).reshape(indices.size)
    dw.set(pt.scatter_add(ranked(dw.old, 2), rows, flat(g, (indices.size, width)), mode="drop"))


def _masked(x: Tensor, batch: int, heads: int, seq: int, fill: float) -> Tensor:
    at_least(1, batch=batch, heads=heads, seq=seq)
    squares = flat(x, (batch * heads, seq, seq))
    return pt.where(pt.arange(seq) > pt.arange(seq)[:, None], fill, squares).reshape(x.shape)


@opcode(2002)
def causal_mask_forward(x: In, y: Out, batch: Size, heads: Size, seq: Size) -> None:
    """y = x [batch*heads,seq,seq], flat, with -10000 above each diagonal"""
    y.flat(x.shape).set(_masked(x, batch, heads, seq, -10000))


@opcode(2003)
def causal_mask_backward(g: In, dx: Out, batch: Size, heads: Size, seq: Size) -> None:
    """dx += g, but not above the diagonals"""
    dx.flat(g.shape).add(_masked(g, batch, heads, seq, 0))


def _turned(x: Tensor, cos: Tensor, sin: Tensor, way: int, **sizes: int) -> Tensor:
    at_least(1, **sizes)
    batch, seq, heads, dim = sizes.values()
    if dim % 2:
        raise pt.ArgumentError(f"dim must be even, and is {dim}")
    cos, sin = ranked(cos, 2), ranked(sin, 2)
    for table in (cos, sin):
        if table.shape[0] < seq or table.shape[1] < dim // 2:
            raise pt.ShapeError(
                f"{table.name} must be at least ({seq}, {dim // 2}), and is {table.shape}"
            )
    pairs = flat(x, (batch, seq, heads, 2, dim // 2))
    cos, sin = (table[:seq, None, None, : dim // 2] for table in (cos, sin))
    signs = pt.asarray([[-way], [way]], dtype=pt.float32)
    return (pairs * cos + pt.flip(pairs, axis=3) * signs * sin).reshape(x.shape)


@opcode(2004)
def rope_forward(
    x: In, cos: In, sin: In, y: Out, batch: Size, seq: Size, heads: Size, dim: Size
) -> None:
    """y = x [batch,seq,heads,dim], flat, with each pair of features turned

    The features i and i + dim/2 are a pair, whose angle has its cos and sin at [position, i].
    """
    y.flat(x.shape).set(_turned(x, cos, sin, 1, batch=batch, seq=seq, heads=heads, dim=dim))


@opcode(2005)
def rope_backward(
    g: In, cos: In, sin: In, dx: Out, batch: Size, seq: Size, heads: Size, dim: Size
) -> None:
    """dx += g, turned the other way"""
    dx.flat(g.shape).add(_turned(g, cos, sin, -1, batch=batch, seq=seq, heads=heads, dim=dim))


@opcode(900)
def markov_count(seq: In, counts: Out, order: Size, num_states: Size) -> None:
    """counts, flat, += how often in seq each history is followed by each state"""
    shape = _markov.table_shape(order, num_states)
    states = shaped(seq, (seq.size,))
    counts.flat(shape).add(_markov.markov_count(states, order, num_states, mode="drop"))


@opcode(902)
def markov_normalize(counts: In, probs: Out, num_histories: Size, num_states: Size) -> None:
    """probs = each row of counts over its sum, or even chances if that is 0"""
    at_least(1, num_histories=num_histories, num_states=num_states)
    shape = num_histories, num_states
    probs.flat(shape).set(_markov.markov_normalize(flat(counts, shape)))


@opcode(904)
def markov_predict(histories: In, probs: In, out: Out, order: Size, num_states: Size) -> None:
    """out [B,num_states] = the row of probs for each of the histories [B,order]"""
    table = flat(probs, _markov.table_shape(order, num_states))
    rows = len(ranked(histories, 2, fewer=True))
    out.set(_markov.markov_predict(shaped(histories, (rows, order)), table, mode="fill"))
