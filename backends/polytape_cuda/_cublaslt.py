"""Calls cuBLASLt through nvmath's bindings, which also work during a graph capture."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from cupy.cuda import runtime
from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt

from polytape import CompileError, OutOfMemoryError
from polytape.plugin import Gemm, Strides

_WORKSPACE_BYTES = 32 << 20
_MAX_PLANS = 1024
_ALLOCATION_FAILED = 3  # CUBLAS_STATUS_ALLOC_FAILED.
_TYPES = {
    "float16": runtime.CUDA_R_16F,
    "bfloat16": 14,  # CUDA_R_16BF, which CuPy does not name.
    "float32": runtime.CUDA_R_32F,
    "float64": runtime.CUDA_R_64F,
}
# With these compute types, float32 is never reduced to TF32.
_COMPUTE = {"float32": cublas.ComputeType.COMPUTE_32F, "float64": cublas.ComputeType.COMPUTE_64F}


def _set(setter: Any, target: int, attribute: int, value: np.generic) -> None:
    data = np.array(value)
    setter(target, attribute, data.ctypes.data, data.nbytes)


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except lt.cuBLASLtError as error:
        if error.status == _ALLOCATION_FAILED:
            raise OutOfMemoryError(f"the CUDA device has no room for cuBLASLt: {error}") from None
        raise CompileError(f"cuBLASLt refused the matmul: {error}") from None


def _own(owned: ExitStack, resource: int, destroy: Callable[[int], object]) -> int:
    owned.callback(destroy, resource)
    return resource


def _layout(
    owned: ExitStack, gemm: Gemm, rows: int, columns: int, leading: int, batch_stride: int
) -> int:
    created = lt.matrix_layout_create(_TYPES[gemm.dtype.name], rows, columns, leading)
    layout, names = _own(owned, created, lt.matrix_layout_destroy), lt.MatrixLayoutAttribute
    if gemm.batch > 1:
        _set(lt.matrix_layout_set_attribute, layout, names.BATCH_COUNT, np.int32(gemm.batch))
        _set(
            lt.matrix_layout_set_attribute,
            layout,
            names.STRIDED_BATCH_OFFSET,
            np.int64(batch_stride),
        )
    return layout


def _operand_layout(owned: ExitStack, gemm: Gemm, strides: Strides, outer: int) -> tuple[int, bool]:
    """Return a column-major layout, and whether its rows run along K."""
    if strides.inner == 1 and strides.outer >= gemm.k:
        return _layout(owned, gemm, gemm.k, outer, strides.outer, strides.batch), True
    return _layout(owned, gemm, outer, gemm.k, strides.inner, strides.batch), False


class Blas:
    """One cuBLASLt handle and workspace. All calls can share them, since they use one stream."""

    def __init__(self) -> None:
        self._owned = ExitStack()
        self._plans = functools.lru_cache(_MAX_PLANS)(self._plan)
        try:
            self._workspace = _own(self._owned, runtime.malloc(_WORKSPACE_BYTES), runtime.free)
            with _translated_errors():
                self._handle = _own(self._owned, lt.create(), lt.destroy)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._plans.cache_clear()
        self._owned.close()

    def plan(self, gemm: Gemm) -> Callable[..., None]:
        """Return a function that queues the matmul, given its tensors' addresses and a stream."""
        with _translated_errors():
            return self._plans(gemm)

    def _plan(self, gemm: Gemm) -> Callable[..., None]:
        with ExitStack() as owned:
            call = self._describe(gemm, owned)
            weakref.finalize(call, owned.pop_all().close).atexit = False
        return call

    def _describe(self, gemm: Gemm, owned: ExitStack) -> Callable[..., None]:
        # The library is column-major, so it computes the result's transpose, with B first.
        scales = np.array([1, 0], np.float64 if gemm.dtype.itemsize == 8 else np.float32)
        scale_type, compute_type = _TYPES[scales.dtype.name], _COMPUTE[scales.dtype.name]
        operation = _own(
            owned, lt.matmul_desc_create(compute_type, scale_type), lt.matmul_desc_destroy
        )
        first, first_rows_are_k = _operand_layout(owned, gemm, gemm.b, gemm.n)
        second, second_rows_are_k = _operand_layout(owned, gemm, gemm.a, gemm.m)
        result = _layout(owned, gemm, gemm.n, gemm.m, gemm.n, gemm.m * gemm.n)
        names = lt.MatmulDescAttribute
        _set(lt.matmul_desc_set_attribute, operation, names.TRANSA, np.int32(first_rows_are_k))
        _set(lt.matmul_desc_set_attribute, operation, names.TRANSB, np.int32(not second_rows_are_k))
        if gemm.bias:
            _set(
                lt.matmul_desc_set_attribute, operation, names.EPILOGUE, np.uint32(lt.Epilogue.BIAS)
            )

        preference = _own(owned, lt.matmul_preference_create(), lt.matmul_preference_destroy)
        limit = lt.MatmulPreferenceAttribute.MAX_WORKSPACE_BYTES
        _set(lt.matmul_preference_set_attribute, preference, limit, np.uint64(_WORKSPACE_BYTES))
        # Split-K partial sums must stay in float32, which is not the default for fp16 and bf16.
        schemes = lt.MatmulPreferenceAttribute.REDUCTION_SCHEME_MASK
        if gemm.dtype.itemsize == 2:
            wide = np.uint32(lt.ReductionScheme.COMPUTE_TYPE)
            _set(lt.matmul_preference_set_attribute, preference, schemes, wide)
        found, count = lt.MatmulHeuristicResult(1), np.zeros(1, np.int32)
        layouts = (first, second, result, result)
        lt.matmul_algo_get_heuristic(
            self._handle, operation, *layouts, preference, 1, found.ptr, count.ctypes.data
        )
        if not count[0]:
            raise CompileError("cuBLASLt has no kernel for the matmul")

        def call(a: int, b: int, *rest: int) -> None:
            *bias, out, stream = rest
            alpha, beta = scales.ctypes.data, scales[1:].ctypes.data
            operands = (alpha, b, first, a, second, beta, out, result, out, result)
            algorithm = found.ptr  # The algorithm is the first field of a result.
            workspace = (self._workspace, _WORKSPACE_BYTES)
            with _translated_errors():
                for address in bias:
                    _set(
                        lt.matmul_desc_set_attribute,
                        operation,
                        names.BIAS_POINTER,
                        np.uint64(address),
                    )
                lt.matmul(self._handle, operation, *operands, algorithm, *workspace, stream)

        return call
