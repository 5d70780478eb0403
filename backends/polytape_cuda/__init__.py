"""The CUDA backend, built on CuPy. It offers cuBLASLt as a candidate for matmuls."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from polytape import DeviceError
from polytape.kernel import Candidate
from polytape.plugin import (
    DeviceInfo,
    DeviceSpec,
    Dialect,
    Graph,
    KernelDevice,
    hookimpl,
    lazy_exports,
    library_matmul,
)
from polytape_cuda._dialect import dialect_for

if TYPE_CHECKING:
    from polytape_cuda._shader import Buffer, Shader
else:
    # There is no `__dir__`, because pluggy reads every attribute that it lists.
    __getattr__, _ = lazy_exports(__name__, "_shader")

__all__ = ["Buffer", "Shader"]
POLYTAPE_API = 1


def _driver() -> ModuleType:
    try:
        from polytape_cuda import _device
    except ImportError as error:
        raise DeviceError(
            f"CuPy or cuda-bindings cannot be imported ({str(error).strip().splitlines()[0]}). "
            "Install the cuda12 or cuda13 extra: "
            'pip install ".[cuda13]" in Polytape\'s source folder'
        ) from None
    return _device


class CudaBackend:
    name = "cuda"

    def devices(self) -> list[DeviceInfo]:
        return _driver().list_devices()

    def why_unusable(self, info: DeviceInfo) -> str | None:
        return _driver().why_unusable(info)

    def open(self, info: DeviceInfo) -> KernelDevice:
        return _driver().CudaDevice(info)

    def dialect(self, spec: DeviceSpec) -> type[Dialect]:
        return dialect_for(spec)


def cublaslt(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    """Offer cuBLASLt for a matmul. In fp16 and bf16 it is only worthwhile on tensor cores."""
    if spec.backend != "cuda" or "cublaslt" not in spec.libraries:
        return []
    dtypes = {"float32", "float64", *(unit.dtype for unit in spec.matrix_units)}
    return library_matmul(
        "cublaslt", body, spec, bias=True, accepts=lambda gemm: gemm.dtype.name in dtypes
    )


@hookimpl
def polytape_backends() -> list[CudaBackend]:
    return [CudaBackend()]


@hookimpl
def polytape_candidates() -> list[Callable[..., list[Candidate]]]:
    return [cublaslt]
