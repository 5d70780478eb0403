"""Polytape's exceptions."""


class PolytapeError(Exception):
    """The base class of Polytape's errors.

    Each subclass also derives from the built-in exception that NumPy or Python would raise.

    Example:
        >>> try:
        ...     pt.ones(3) + pt.ones(4)
        ... except pt.PolytapeError as error:
        ...     print(type(error).__name__, isinstance(error, ValueError))
        ShapeError True
    """


class ArgumentError(PolytapeError, ValueError):
    """An argument has an invalid value."""


class ShapeError(PolytapeError, ValueError):
    """Shapes or axes are incompatible."""


class DTypeError(PolytapeError, TypeError):
    """A dtype or a Python type is not accepted, or a value does not fit in a dtype."""


class IndexingError(PolytapeError, IndexError):
    """An index is out of range, or is of an unsupported kind."""


class AxisError(ShapeError, IndexingError):
    """An axis is out of range. As in NumPy, this is both a ValueError and an IndexError."""


class UnknownNameError(PolytapeError, KeyError):
    """A name was not found, such as that of an op, a submodule or a named tensor."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class TapeError(PolytapeError, ValueError):
    """A tape is damaged, inconsistent, or uses an op that is not registered."""


class CheckpointError(PolytapeError, ValueError):
    """A checkpoint or a safetensors file is damaged, or does not fit what it is loaded into."""


class RecordingError(PolytapeError, RuntimeError):
    """A `jit` function did something that a replay cannot reproduce, such as read a value."""


class LostWriteError(PolytapeError, RuntimeError):
    """A write had no effect, because it went to a copy that was never read.

    Slicing, transposing, reshaping, iterating, `detach()` and `state_dict()` return copies, not
    views. If such a copy is written and then dropped unread, the write was meant for its source.
    The engine's next read or write then raises this error, which names the line. Under `jit`, the
    call itself raises it.

    A copy made by `pt.asarray(x, copy=True)` is never checked. Nor is one that has become state: a
    module's attribute, a tensor that a `jit` function captures, or a `detach()` that one line keeps
    updating from its old value, such as a moving average.

    Example:
        >>> x = pt.zeros((2, 2))
        >>> x[0][1] = 5  # should be x[0, 1] = 5
        >>> try:
        ...     x.numpy()
        ... except pt.LostWriteError as error:
        ...     print(error)
        the write at ... had no effect, because it went to a copy that was never read. ...
    """


class GradientError(PolytapeError, RuntimeError):
    """A gradient cannot be computed, or would be dropped silently."""


class CompileError(PolytapeError, RuntimeError):
    """An op or a graph cannot be compiled for this device."""


class UnsupportedError(CompileError):
    """The device does not support a dtype, or a function for a dtype."""


class ThreadLimitError(CompileError):
    """The driver allows a kernel fewer threads than it needs. The compiler plans for that many.

    Attributes:
        threads: The most threads that the driver allows it, or 0 if that is not known.
    """

    def __init__(self, message: str, threads: int = 0) -> None:
        super().__init__(message)
        self.threads = threads


class DeviceError(PolytapeError, RuntimeError):
    """A device is missing, closed or lost."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device has too little memory for an allocation."""


class PluginError(PolytapeError, RuntimeError):
    """A plugin or an op definition breaks its contract."""
