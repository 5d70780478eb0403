"""The workloads in JAX, with `jax.jit` over the whole step and the state donated."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contender import Contender, Step
from benchmarks.device_lock import DeviceLock
from benchmarks.inputs import Inputs
from benchmarks.workloads import Workload


def _loss(params: list[Any], x: Any, labels: Any) -> Any:
    for weight, bias in zip(params[::2], params[1::2], strict=True):
        scores = x @ weight.T + bias
        x = jax.nn.relu(scores)
    return -jnp.take_along_axis(jax.nn.log_softmax(scores), labels[:, None], 1).mean()


def _train(state: tuple[Any, ...], x: Any, labels: Any) -> tuple[Any, Any]:
    params, means, squares, step = state
    loss, grads = jax.value_and_grad(_loss)(params, x, labels)
    step += 1
    means = [0.9 * m + 0.1 * g for m, g in zip(means, grads, strict=True)]
    squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, grads, strict=True)]
    params = [
        p - 1e-3 * (0.01 * p + m / (1 - 0.9**step) / (jnp.sqrt(v / (1 - 0.999**step)) + 1e-8))
        for p, m, v in zip(params, means, squares, strict=True)
    ]
    return (params, means, squares, step), loss


def _norm(x: Any, bias: Any, residual: Any, scale: Any, shift: Any) -> Any:
    hidden = jax.nn.gelu(x + bias, approximate=True) + residual
    return jax.nn.standardize(hidden, epsilon=1e-5) * scale + shift


class Jax(Contender):
    def __init__(self, variant: str, workload: Workload, lock: DeviceLock) -> None:
        super().__init__(variant, workload, lock)
        jax.config.update("jax_default_matmul_precision", "highest")
        self.description = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"
        self.on_cpu = jax.default_backend() == "cpu"

    def mlp_train(self, given: Inputs) -> Step:
        x, labels, *params = given.arrays
        moments = ([jnp.zeros_like(p) for p in params] for _ in range(2))
        state = ([jnp.array(p) for p in params], *moments, jnp.zeros((), jnp.float32))
        train, batch = jax.jit(_train, donate_argnums=0), (jnp.array(x), jnp.array(labels))

        def step() -> Any:
            nonlocal state
            state, loss = train(state, *batch)
            return loss

        return step

    def matmul(self, given: Inputs) -> Step:
        return functools.partial(jax.jit(jnp.matmul), *map(jnp.array, given.arrays))

    def fused_norm(self, given: Inputs) -> Step:
        return functools.partial(jax.jit(_norm), *map(jnp.array, given.arrays))

    def fetch(self, result: Any) -> np.ndarray:
        return np.asarray(result)

    def wait(self, result: Any) -> None:
        result.block_until_ready()
