"""Reads and writes elements of 8 and 16 bits in a binding of 32-bit words."""

from __future__ import annotations

from collections.abc import Sequence

from polytape.plugin import Slot


def element_type(slot: Slot) -> str:
    return "vec2u" if _in_pairs(slot) else "atomic<u32>" if 1 in slot.writes else "u32"


def _in_pairs(slot: Slot) -> bool:
    """Return whether the slot is always accessed two words at a time."""
    return slot.dtype.itemsize == 2 and slot.reads | slot.writes == {4}


def read(array: str, slot: Slot, index: str, width: int) -> str:
    """Return the expression for one element or a vec4, widened to 32 bits."""
    size, bits = slot.dtype.itemsize, 8 * slot.dtype.itemsize

    def word(at: str) -> str:
        return f"atomicLoad(&{array}[{at}])" if 1 in slot.writes else f"{array}[{at}]"

    if width == 1:
        at, shift = _word_and_shift(slot, index)
        words, above, unsigned, signed = word(at), f"({32 - bits}u - {shift})", "u32", "i32"
    else:
        lanes = [divmod(lane * bits, 32) for lane in range(4)]
        pair = ", ".join(word(f"{index} * {size} + {at}") for at in range(size))
        words = f"vec2u({pair}).xxyy" if size == 2 else f"vec4u({pair})"
        words = f"{array}[{index}].xxyy" if _in_pairs(slot) else words
        above = f"vec4u({', '.join(f'{32 - bits - shift}u' for _, shift in lanes)})"
        unsigned, signed = "vec4u", "vec4i"
    # Shift to the top of the word and back, which sign-extends a signed element.
    top = f"({words} << {above})"
    top = f"bitcast<{signed}>{top}" if slot.dtype.kind == "i" else top
    value = f"({top} >> {unsigned}({32 - bits}u))"
    return f"{value} != {unsigned}()" if slot.dtype.kind == "b" else value


def write(array: str, slot: Slot, index: str, values: Sequence[str]) -> list[str]:
    """Return the statements of a store. A vec4 fills whole words; one element needs atomics."""
    size, bits = slot.dtype.itemsize, 8 * slot.dtype.itemsize
    mask, convert = f"{(1 << bits) - 1:#x}u", "bitcast<u32>" if slot.dtype.kind == "i" else "u32"
    fields = [f"({convert}({value}) & {mask})" for value in values]
    if len(values) == 1:
        at, shift = _word_and_shift(slot, index)
        return [
            f"atomicAnd(&{array}[{at}], ~({mask} << {shift}));",
            f"atomicOr(&{array}[{at}], {fields[0]} << {shift});",
        ]
    if _in_pairs(slot):
        low, high = (f"{fields[i]} | ({fields[i + 1]} << 16u)" for i in (0, 2))
        return [f"{array}[{index}] = vec2u({low}, {high});"]
    lines, count = [], 4 // size
    for n in range(size):
        word = f"{array}[{index} * {size} + {n}]"
        packed = " | ".join(f"({fields[n * count + i]} << {bits * i}u)" for i in range(count))
        lines.append(
            f"atomicStore(&{word}, {packed});" if 1 in slot.writes else f"{word} = {packed};"
        )
    return lines


def _word_and_shift(slot: Slot, index: str) -> tuple[str, str]:
    """Return the index of the word that holds an element, and the element's lowest bit."""
    count = 4 // slot.dtype.itemsize
    return f"u32({index}) / {count}u", f"(u32({index}) % {count}u * {32 // count}u)"
