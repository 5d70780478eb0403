"""The CUDA backend, through CuPy, with cuBLASLt and flash attention as candidates."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from polytape import DeviceError
from polytape.kernel import Candidate
from polytape.plugin import DeviceInfo, Graph, KernelDevice, Limits, hookimpl, library_matmul
from polytape_cuda._attention import flash
from polytape_cuda._dialect import CudaDialect

if TYPE_CHECKING:
    from polytape_cuda._shader import Buffer, Shader

__all__ = ["Buffer", "Shader"]
POLYTAPE_API = 1


def __getattr__(name: str) -> Any:
    """Every program loads this package for its backend, and few have a shader."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._shader"), name)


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

    def open(self, info: DeviceInfo) -> KernelDevice:
        return _driver().CudaDevice(info)


def cublaslt(body: Graph, device: KernelDevice, limits: Limits) -> list[Candidate]:
    plan = getattr(device, "plan_gemm", None) if issubclass(device.dialect, CudaDialect) else None
    return library_matmul("cublaslt", body, limits, plan, bias=True) if plan else []


@hookimpl
def polytape_backends() -> list[CudaBackend]:
    return [CudaBackend()]


@hookimpl
def polytape_candidates() -> list[Callable[..., list[Candidate]]]:
    return [cublaslt, flash]
