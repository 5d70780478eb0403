import gc
import weakref

import array_api_strict as strict
import numpy as np
import pytest

import polytape as pt
from polytape import op
from tests.support import close, normal, open_engine

DTYPES = sorted({*pt.__array_namespace_info__().dtypes(), "float16", "bfloat16"})


class Foreign:
    """An array that supports only DLPack. Without `versioned`, it predates DLPack 1.0."""

    def __init__(self, array, versioned=True):
        self.array, self.versioned = array, versioned
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream=None, **options):
        if options and not self.versioned:
            raise TypeError("unexpected keyword")
        return self.array.__dlpack__(stream=stream, **options)


def test_arrays_are_exported_and_imported_on_every_backend(engine):
    source = np.arange(6, dtype=np.int16).reshape(2, 3).T
    tensor = pt.from_dlpack(Foreign(source))
    exported = np.from_dlpack(tensor, device="cpu")
    assert exported.dtype == np.int16 and exported.tolist() == source.tolist()
    if engine.device.backend != "cuda":
        assert strict.from_dlpack(tensor).shape == (3, 2)
    if engine.device.backend != "reference":
        with pytest.raises(BufferError, match="copy"):
            np.from_dlpack(tensor, device="cpu", copy=False)
        with pytest.raises(BufferError, match="copy"):
            pt.from_dlpack(np.zeros(3), copy=False)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_and_rank_survives_a_capsule(engine, name):
    for shape in ((), (0, 3), (2, 3)):
        data = op.random_array(np.random.default_rng(0), shape, getattr(pt, name))
        back = pt.from_dlpack(Foreign(pt.from_dlpack(data)))
        assert back.spec == (shape, data.dtype) and back.numpy().tobytes() == data.tobytes()


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_numpy_and_the_reference_see_each_others_writes(reference, wrap):
    whole = np.arange(8, dtype=np.float32)
    x = pt.from_dlpack(wrap(whole[1:4]), copy=False)
    whole[1] = 10
    x += 1
    x[1] = -1
    pt.jit(lambda: x.assign(x * 2))()
    assert whole.tolist() == [0, 22, -2, 8, 4, 5, 6, 7]
    assert np.shares_memory(np.from_dlpack(x, copy=False), whole)

    y = pt.arange(3.0)
    seen = np.from_dlpack(y)
    y.assign(y + 1)
    seen[0] = 7
    assert y.tolist() == seen.tolist() == [7, 2, 3]


def test_only_the_shared_tensor_itself_stops_being_a_value(reference):
    x, other = pt.arange(4.0), pt.zeros(4)
    before = x.detach()
    seen = np.from_dlpack(x)
    after = [
        x.detach(),
        x.reshape(2, 2),
        pt.asarray(x),
        other.assign(x),
        np.from_dlpack(x, copy=True),
    ]
    seen[:] = 9
    assert all(np.ravel(y).tolist() == [0, 1, 2, 3] for y in (before, *after))
    assert after[0].assign(5).tolist() == [5] * 4
    assert x.tolist() == seen.tolist() == [9] * 4


def test_a_gradient_uses_the_value_that_the_op_saw(reference):
    data = np.array([3.0], np.float32)
    weight = pt.asarray([1.0], requires_grad=True)
    loss = (weight * pt.from_dlpack(data)).sum()
    data[0] = 100
    loss.backward()
    assert weight.grad.item() == 3


def test_an_export_ends_when_the_consumer_releases_it(reference):
    x = pt.arange(4.0)
    np.from_dlpack(x)
    allocations, twin = reference.memory().allocations, x.detach()
    assert reference.memory().allocations == allocations and twin.tolist() == [0, 1, 2, 3]


def test_memory_that_is_read_only_is_never_written(reference):
    data = np.arange(3.0)
    old = pt.from_dlpack(Foreign(data, versioned=False), copy=False)
    data.flags.writeable = False
    new = pt.from_dlpack(Foreign(data), copy=False)
    old += 1
    pt.jit(lambda: new.assign(new + 2))()
    assert (data.tolist(), old.tolist(), new.tolist()) == ([0, 1, 2], [1, 2, 3], [2, 3, 4])


def test_what_cannot_be_shared_is_copied_unless_that_is_forbidden(reference):
    data = np.arange(12.0).reshape(3, 4)
    for view in (data.T, data[::-1], data[:, ::2], data.astype(">f8")):
        assert pt.from_dlpack(view).tolist() == view.tolist()
        with pytest.raises(BufferError, match="copy=False"):
            pt.from_dlpack(view, copy=False)
    copied, recorded = pt.from_dlpack(data, copy=True), pt.jit(lambda: pt.from_dlpack(data) + 0)
    recorded()
    data[0, 0] = 5
    assert (copied[0, 0].item(), recorded()[0, 0].item()) == (0, 5)


def test_shared_memory_lives_exactly_as_long_as_either_side_holds_it(reference):
    data = np.arange(1000.0)
    alive, x = weakref.ref(data), pt.from_dlpack(Foreign(data))
    del data
    assert x.sum().item() == 499500 and alive() is not None
    del x
    assert alive() is None

    live = reference.memory().live_buffers
    seen, unused = np.from_dlpack(pt.full(1000, 1.0)), pt.full(1000, 1.0).__dlpack__()
    others = [pt.full(1000, 2.0) for _ in range(3)]
    assert (seen == 1).all()
    del seen, unused, others
    assert reference.memory().live_buffers == live


def test_an_export_outlives_its_engine():
    with open_engine("reference"):
        seen = np.from_dlpack(pt.full(100000, 3.0))
    gc.collect()
    litter = [np.zeros(100000, np.float32) for _ in range(4)]
    assert (seen == 3).all() and not np.any(litter)


def test_a_traced_tensor_cannot_be_exported(engine):
    with pytest.raises(pt.RecordingError):
        pt.jit(np.from_dlpack)(pt.ones(3))
    assert hasattr(pt.ones(3), "__cuda_array_interface__") == (engine.device.backend == "cuda")


def test_exported_state_keeps_its_address_and_is_never_assumed_unchanged(backend):
    """Only CUDA exports memory, but a direct call of `export` tests the engine's part anywhere."""
    with open_engine(backend, limits={"bindings": 8}) as engine:
        state = [pt.asarray(normal(1000, seed=i)) for i in range(12)]
        step = pt.jit(lambda: [x.assign(x * 2) for x in state[1:]] and None)
        hoisted = pt.jit(lambda x: x * state[0].sum())
        step(), hoisted(1.0)
        exports = [engine.context.borrows.export(state[i], ordered=True) for i in (0, 5)]
        windows = [export.storage.window for export in exports]
        for turn in (1, 2, 3):
            for window in windows:
                engine.context.memory.write(window, np.full(1000, turn, np.float32).view(np.uint8))
            step()
            assert hoisted(1.0).item() == 1000 * turn
            assert set(engine.context.memory.read(windows[1], 4000).view(np.float32)) == {2 * turn}
        del exports
        close(state[6], 16 * normal(1000, seed=6))


def test_a_replay_refuses_to_write_memory_that_another_of_its_tensors_shares(reference):
    data, own = np.zeros(4), pt.zeros(2)
    a, b, apart = (pt.from_dlpack(data[i : i + 2]) for i in (0, 1, 2))
    step = pt.jit(lambda x, y: (x.assign(x + 1), y.sum())[1])
    for pair in ((a, b), (own, pt.from_dlpack(np.from_dlpack(own)))):
        with pytest.raises(pt.ArgumentError, match="another of its tensors shares"):
            step(*pair)
    assert step(a, apart).item() == 0 and data.tolist() == [1, 1, 0, 0]
