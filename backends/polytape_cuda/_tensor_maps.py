"""Encodes the descriptors by which the Tensor Memory Accelerator (TMA) copies tiles."""

from __future__ import annotations

import functools
from typing import Any

from cuda.bindings import driver

from polytape.plugin import TensorMap
from polytape_cuda import _errors

_ITEM_BYTES = 2


@functools.lru_cache(1024)  # Layers share activations, and sizes share weights.
def encode(view: TensorMap, address: int) -> Any:
    """Return the `CUtensorMap` for a view of the tensor at this address."""
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{view.box[0] * _ITEM_BYTES}B"
    status, encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(view.shape),
        address + view.offset * _ITEM_BYTES,
        [driver.cuuint64_t(size) for size in view.shape],
        [driver.cuuint64_t(stride * _ITEM_BYTES) for stride in view.strides[1:]],
        [driver.cuuint32_t(size) for size in view.box],
        [driver.cuuint32_t(1) for _ in view.box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise _errors.from_status(int(status), f"it refused {view}: {status.name}")
    return encoded
