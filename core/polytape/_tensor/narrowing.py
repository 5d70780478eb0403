"""Converts a value to the dtype of the tensor that it is written to."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from polytape._base.dtypes import DType, as_array

if TYPE_CHECKING:
    from polytape._tensor.tensor import Tensor


def stored_as(source: Tensor | np.ndarray, dtype: DType) -> Tensor | np.ndarray:
    """The value in the destination's dtype."""
    return as_array(source, dtype) if isinstance(source, np.ndarray) else source.astype(dtype)
