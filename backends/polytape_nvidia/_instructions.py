"""The instructions of pipelined and warp-specialized kernels, in inline PTX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

Texts = Sequence[str]
Instruction = Callable[[Texts, Texts], str]

_FOUR = "{%0,%1,%2,%3}"
# Each entry has the PTX, and the constraints of the targets and of the arguments. The constraint
# "s" stands for a pointer into shared memory.
_TABLE = {
    "load_words": (f"ld.global.v4.u32 {_FOUR}, [%4];", "rrrr", "l"),
    "stream_words": (f"ld.global.cs.v4.u32 {_FOUR}, [%4];", "rrrr", "l"),
    "store_words": ("st.global.v4.u32 [%0], {%1,%2,%3,%4};", "", "lrrrr"),
    "load_local_words": (f"ld.shared.v4.u32 {_FOUR}, [%4];", "rrrr", "s"),
    "store_local_words": ("st.shared.v4.u32 [%0], {%1,%2,%3,%4};", "", "srrrr"),
    "copy_async": ("cp.async.cg.shared.global [%0], [%1], 16, %2;", "", "slr"),
    "commit_copies": ("cp.async.commit_group;", "", ""),
    "wait_copies": ("cp.async.wait_group %0;", "", "n"),
    "load_fragments": (f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_FOUR}, [%4];", "rrrr", "s"),
    "load_transposed_fragments": (
        f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {_FOUR}, [%4];",
        "rrrr",
        "s",
    ),
    "subgroup_barrier": ("bar.warp.sync 0xffffffff;", "", ""),
    "subgroup_uniform": ("shfl.sync.idx.b32 %0, %1, 0, 31, 0xffffffff;", "r", "r"),
    "publish_tiles": ("fence.proxy.async.shared::cta;", "", ""),
    "commit_mma": ("wgmma.commit_group.sync.aligned;", "", ""),
    "init_barrier": ("mbarrier.init.shared::cta.b64 [%0], %1;", "", "sr"),
    "arrive": ("mbarrier.arrive.shared::cta.b64 _, [%0];", "", "s"),
    "arrive_after_copies": ("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", "", "s"),
    "arrive_and_expect": ("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "", "sr"),
    "wait_barrier": (
        "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
        "@!p bra AGAIN; }",
        "",
        "sr",
    ),
    "prefetch_tensor_map": ("prefetch.tensormap [%0];", "", "l"),
    "release_registers": ("setmaxnreg.dec.sync.aligned.u32 %0;", "", "n"),
    "claim_registers": ("setmaxnreg.inc.sync.aligned.u32 %0;", "", "n"),
}
# These have no side effects, so the compiler may move or drop them.
_PURE = {
    "pack_float16": ("cvt.rn.f16x2.f32 %0, %2, %1;", "r", "ff"),
    "pack_bfloat16": ("cvt.rn.bf16x2.f32 %0, %2, %1;", "r", "ff"),
    "fma_float16": ("fma.rn.f16x2 %0, %1, %2, %3;", "r", "rrr"),
    "fma_bfloat16": ("fma.rn.bf16x2 %0, %1, %2, %3;", "r", "rrr"),
    "max_number": ("max.f32 %0, %1, %2;", "f", "ff"),
}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def instructions(shared_address: str) -> dict[str, Instruction]:
    """Return the entries of `Dialect.INSTRUCTIONS` for `async_copies`, `bulk_copies` and `wgmma`.

    Args:
        shared_address: The format that converts a pointer into shared memory to its 32-bit address.
    """
    address = shared_address.format
    return {
        **{op: functools.partial(_statement, address, *x, False) for op, x in _TABLE.items()},
        **{op: functools.partial(_statement, address, *x, True) for op, x in _PURE.items()},
        "wgmma_float16": functools.partial(_wgmma, address, "f16"),
        "wgmma_bfloat16": functools.partial(_wgmma, address, "bf16"),
        "begin_mma": lambda sums, words: _pin(sums, words) + _asm("wgmma.fence.sync.aligned;"),
        "wait_mma": _wait_mma,
        "copy_bulk": functools.partial(_copy_bulk, address),
        "exit": lambda targets, arguments: "return;",
    }


def _asm(ptx: str, outputs: Texts = (), inputs: Texts = (), *, pure: bool = False) -> str:
    operands = f'"{ptx}" : {", ".join(outputs)} : {", ".join(inputs)}'
    return f"asm({operands});" if pure else f'asm volatile({operands} : "memory");'


def _statement(
    address: Callable[[str], str],
    ptx: str,
    outputs: str,
    inputs: str,
    pure: bool,
    targets: Texts,
    arguments: Texts,
) -> str:
    written = [f'"={kind}"({x})' for kind, x in zip(outputs, targets, strict=True)]
    read = [
        f'"r"({address(x)})' if kind == "s" else f'"{kind}"({x})'
        for kind, x in zip(inputs, arguments, strict=True)
    ]
    return _asm(ptx, written, read, pure=pure)


def _pin(sums: Texts, words: Texts) -> str:
    """Keep the compiler from moving the uses of registers that `wgmma` is still accessing."""
    outputs, inputs = [f'"+f"({x})' for x in sums], [f'"r"({x})' for x in words]
    return _asm("", outputs, inputs) if sums or words else ""


def _wait_mma(sums: Texts, arguments: Texts) -> str:
    pending, *words = arguments
    return _asm(f"wgmma.wait_group.sync.aligned {pending};") + _pin(sums, words)


def _descriptor(address: str, offset: str, panel_bytes: str, row_bytes: str) -> str:
    """Return a matrix descriptor, whose addresses and strides count 16 bytes."""
    low = int(offset) // 16 + (int(panel_bytes) // 16 << 16)
    high = 8 * int(row_bytes) // 16 | _SWIZZLE_MODES[int(row_bytes)] << 30
    return f'"r"((({address} & 0x3ffffu) >> 4) + {low}u), "n"({high - (high >> 31 << 32)})'


def _wgmma(address: Callable[[str], str], ptx_type: str, sums: Texts, arguments: Texts) -> str:
    """Print `sums += A @ B`. See `multiply_async` in the kernel language for the arguments."""
    count, b_pointer = len(sums), arguments[0]
    *b_layout, b_transposed = arguments[-4:]
    inputs = [_descriptor(address(b_pointer), *b_layout)]
    setup = f".reg .b64 a, b; mov.b64 b, {{%{count}, %{count + 1}}};"
    if len(arguments) == 9:  # A is in registers.
        inputs += [f'"r"({word})' for word in arguments[1:5]]
        a, transposes = _registers(count + 2, 4), b_transposed
    else:
        a_pointer, *a_layout, a_transposed = arguments[1:6]
        inputs.append(_descriptor(address(a_pointer), *a_layout))
        setup += f" mov.b64 a, {{%{count + 2}, %{count + 3}}};"
        a, transposes = "a", f"{a_transposed}, {b_transposed}"
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{ptx_type}.{ptx_type}"
    ptx = f"{{ {setup} {name} {_registers(0, count)}, {a}, b, 1, 1, 1, {transposes}; }}"
    return _asm(ptx, [f'"+f"({x})' for x in sums], inputs)


def _copy_bulk(address: Callable[[str], str], targets: Texts, arguments: Texts) -> str:
    tile, barrier, tensor_map, *coordinates = arguments
    rank = len(coordinates)
    name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    inputs = [f'"r"({address(tile)})', f'"r"({address(barrier)})', f'"l"({tensor_map})']
    ptx = f"{name} [%0], [%2, {_registers(3, rank)}], [%1];"
    return _asm(ptx, (), [*inputs, *(f'"r"({x})' for x in coordinates)])


def _registers(first: int, count: int) -> str:
    return "{" + ",".join(f"%{first + i}" for i in range(count)) + "}"
