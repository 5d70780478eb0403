"""Finds data races between subgroups in workgroup memory, whatever order they happen to run in."""

import numpy as np


class Races:
    """For each byte, the subgroups that have read it and written it since the last barrier."""

    def __init__(self, arrays):
        self._masks = {id(x): np.zeros((2, x.nbytes), np.uint32) for x in arrays}

    def clear(self):
        for masks in self._masks.values():
            masks.fill(0)

    def stop(self):
        """Give up on a kernel that has barriers of its own, which order only some accesses."""
        self._masks = {}

    def access(self, subgroup, array, offsets, *, write):
        """Note an access to the elements that begin at these byte offsets."""
        if id(array) not in self._masks:
            return
        (readers, writers), own = self._masks[id(array)], np.uint32(1 << subgroup)
        others = writers[offsets] | readers[offsets] if write else writers[offsets]
        assert not (others & ~own).any(), "two subgroups race for workgroup memory"
        (writers if write else readers)[offsets] |= own
