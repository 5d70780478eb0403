"""Embeddings, causal masks, rotary position embeddings (RoPE) and Markov chains."""

import polytape as pt
from polytape import Tensor
from polytape_commands import _markov
from polytape_commands._operands import as_indices, check_at_least, flat, with_rank, with_shape
from polytape_commands._registry import In, Out, Size, opcode


@opcode(606)
def embedding_forward(indices: In, w: In, out: Out) -> None:
    """out = the rows of w [V,D] at the indices, with zeros for an index out of range"""
    w = with_rank(w, 2)
    rows = as_indices(indices, len(w))
    found = pt.where((rows < len(w))[..., None], pt.take(w, rows, axis=0, mode="fill"), 0)
    out.flat(found.shape).set(found)


@opcode(607)
def embedding_backward(g: In, indices: In, dw: Out) -> None:
    """dw[indices] += the rows of g"""
    count, width = with_rank(dw.old, 2).shape
    rows = as_indices(indices, count).reshape(indices.size)
    dw.set(pt.scatter_add(with_rank(dw.old, 2), rows, flat(g, (indices.size, width)), mode="drop"))


def _causal_mask(x: Tensor, batch: int, heads: int, seq: int, fill: float) -> Tensor:
    check_at_least(1, batch=batch, heads=heads, seq=seq)
    scores = flat(x, (batch * heads, seq, seq))
    return pt.where(pt.arange(seq) > pt.arange(seq)[:, None], fill, scores).reshape(x.shape)


@opcode(2002)
def causal_mask_forward(x: In, y: Out, batch: Size, heads: Size, seq: Size) -> None:
    """y = x [batch*heads,seq,seq], flat, with -10000 above each diagonal"""
    y.flat(x.shape).set(_causal_mask(x, batch, heads, seq, -10000))


@opcode(2003)
def causal_mask_backward(g: In, dx: Out, batch: Size, heads: Size, seq: Size) -> None:
    """dx += g, except above each diagonal"""
    dx.flat(g.shape).add(_causal_mask(g, batch, heads, seq, 0))


def _rope(x: Tensor, cos: Tensor, sin: Tensor, direction: int, **sizes: int) -> Tensor:
    check_at_least(1, **sizes)
    batch, seq, heads, dim = sizes.values()
    if dim % 2:
        raise pt.ArgumentError(f"dim must be even, not {dim}")
    cos, sin = with_rank(cos, 2), with_rank(sin, 2)
    for table in (cos, sin):
        if table.shape[0] < seq or table.shape[1] < dim // 2:
            raise pt.ShapeError(
                f"{table.name} must be at least ({seq}, {dim // 2}), not {table.shape}"
            )
    pairs = flat(x, (batch, seq, heads, 2, dim // 2))
    cos, sin = (table[:seq, None, None, : dim // 2] for table in (cos, sin))
    signs = pt.asarray([[-direction], [direction]], dtype=pt.float32)
    return (pairs * cos + pt.flip(pairs, axis=3) * signs * sin).reshape(x.shape)


@opcode(2004)
def rope_forward(
    x: In, cos: In, sin: In, y: Out, batch: Size, seq: Size, heads: Size, dim: Size
) -> None:
    """y = x [batch,seq,heads,dim], flat, with each pair of features rotated

    Features i and i + dim/2 form a pair. The cosine and sine of its angle are at [position, i].
    """
    y.flat(x.shape).set(_rope(x, cos, sin, 1, batch=batch, seq=seq, heads=heads, dim=dim))


@opcode(2005)
def rope_backward(
    g: In, cos: In, sin: In, dx: Out, batch: Size, seq: Size, heads: Size, dim: Size
) -> None:
    """dx += g, rotated in the opposite direction"""
    dx.flat(g.shape).add(_rope(g, cos, sin, -1, batch=batch, seq=seq, heads=heads, dim=dim))


@opcode(900)
def markov_count(seq: In, counts: Out, order: Size, num_states: Size) -> None:
    """counts += how often each history in seq is followed by each state, flat"""
    shape = _markov.table_shape(order, num_states)
    states = with_shape(seq, (seq.size,))
    counts.flat(shape).add(_markov.markov_count(states, order, num_states, mode="drop"))


@opcode(902)
def markov_normalize(counts: In, probs: Out, num_histories: Size, num_states: Size) -> None:
    """probs = each row of counts divided by its sum, or uniform if the sum is 0"""
    check_at_least(1, num_histories=num_histories, num_states=num_states)
    shape = num_histories, num_states
    probs.flat(shape).set(_markov.markov_normalize(flat(counts, shape)))


@opcode(904)
def markov_predict(histories: In, probs: In, out: Out, order: Size, num_states: Size) -> None:
    """out [B,num_states] = the row of probs for each of the histories [B,order]"""
    table = flat(probs, _markov.table_shape(order, num_states))
    rows = len(with_rank(histories, 2, fewer=True))
    out.set(_markov.markov_predict(with_shape(histories, (rows, order)), table, mode="fill"))
