import numpy as np

import polytape as pt
from tests.support import normal


def halves(*shapes, dtype="float16"):
    dtype = pt.bfloat16 if dtype == "bfloat16" else np.dtype(dtype)
    return [normal(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]


def _arrays(results):
    results = results if isinstance(results, tuple | list) else [results]
    return [x.numpy() for x in results]


def check_candidates(engine, function, inputs, prefixes, *, ulps=2):
    """Hold each candidate with one of the prefixes to the reference, and return their names."""
    tape = pt.jit(function).tape(*inputs)
    with pt.Engine("reference") as reference:
        expected = _arrays(reference.compile(tape)(*inputs))
    names = [name for name in engine.compile(tape).candidates if name.startswith(prefixes)]
    assert names, engine.compile(tape).candidates
    epsilon = 2**-8 if any(x.dtype.name == "bfloat16" for x in inputs) else 2**-11
    for name in names:
        program = engine.compile(tape, candidate=name)
        assert any(part.endswith(name) for kernel in program.kernels for part in kernel.parts)
        for found, wanted in zip(_arrays(program(*inputs)), expected, strict=True):
            found, wanted = found.astype(np.float64), wanted.astype(np.float64)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(found, wanted, 0, ulps * epsilon * scale, err_msg=name)
    return names
