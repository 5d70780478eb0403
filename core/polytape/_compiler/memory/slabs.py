"""Slabs: small tensors lie in one allocation, so that a kernel reaches them all by one binding.

    bindings: %bias1, %bias2, %bias3            three
    bindings: the slab of state                 one, and three offsets as run-time scalars

There is one slab for state, which programs that share state also share, and one for temporaries.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence

from polytape._base.dtypes import Spec
from polytape._compiler.memory.arenas import padded
from polytape._device_spec import DeviceSpec

_SMALL_BYTES = 1 << 20
_SLAB_BYTES = 64 << 20


class Slabs:
    """Assigns buffers to slabs as launches ask for that.

    Attributes:
        buffers: The type of each buffer.
        members: The buffers that have to lie in a slab.
    """

    def __init__(
        self, buffers: Sequence[Spec], slab_of: Callable[[int], str | None], spec: DeviceSpec
    ) -> None:
        """`slab_of(buffer)` names the slab that a buffer could lie in, if there is one."""
        self.buffers, self.members = buffers, set[int]()
        self._slab_of, self._alignment = slab_of, spec.alignment
        self._free_bytes = min(_SLAB_BYTES, spec.binding_bytes, spec.buffer_bytes)

    def binding_key(self, buffer: int, in_slab: Container[int]) -> Hashable:
        """Return a key that is equal for buffers which share a binding."""
        return (self._slab_of(buffer), self.buffers[buffer].dtype) if buffer in in_slab else buffer

    def pack(self, buffers: set[int], bindings: int) -> set[int] | None:
        """Put the small buffers into slabs and return them, if all then fit so many bindings."""
        small = {b for b in buffers if self._slab_of(b) and self.buffers[b].nbytes <= _SMALL_BYTES}
        needed = sum(padded(self.buffers[b].nbytes, self._alignment) for b in small - self.members)
        if (
            needed > self._free_bytes
            or len({self.binding_key(b, small) for b in buffers}) > bindings
        ):
            return None
        self._free_bytes -= needed
        self.members |= small
        return small
