"""Every error that Polytape raises."""


class PolytapeError(Exception):
    """The base of all of Polytape's errors."""


class ArgumentError(PolytapeError, ValueError):
    """An argument has a value that the function does not take."""


class ShapeError(PolytapeError, ValueError):
    """Shapes or axes do not fit together."""


class DTypeError(PolytapeError, TypeError):
    """A dtype or a Python type is not one that the function takes."""


class IndexingError(PolytapeError, IndexError):
    """An index is out of range, or of a kind that is not supported."""


class AxisError(ShapeError, IndexingError):
    """An axis is out of range, which NumPy and the array API count as both."""


class UnknownNameError(PolytapeError, KeyError):
    """Nothing goes by that name."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class TapeError(PolytapeError, ValueError):
    """A tape is damaged, inconsistent, or uses an op that is not registered."""


class CheckpointError(PolytapeError, ValueError):
    """A checkpoint or a safetensors file is damaged, or does not fit what it is loaded into."""


class RecordingError(PolytapeError, RuntimeError):
    """Something was done that a recording cannot replay."""


class LostWriteError(PolytapeError, RuntimeError):
    """A write went to a copy that was never read, and so has had no effect."""


class GradientError(PolytapeError, RuntimeError):
    """A gradient cannot be computed."""


class CompileError(PolytapeError, RuntimeError):
    """Work cannot be turned into a kernel for this device."""


class UnsupportedError(CompileError):
    """The device lacks a dtype, or a function for a dtype."""


class DeviceError(PolytapeError, RuntimeError):
    """A device is missing, closed or lost."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The device cannot hold an allocation."""


class PluginError(PolytapeError, RuntimeError):
    """A plugin or an op definition breaks its contract."""
