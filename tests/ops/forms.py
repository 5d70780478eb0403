"""The ways a user may pass data. Each form has one converter for arrays and one for numbers."""

import numpy as np


def _read_only(x):
    x = np.array(x)
    x.flags.writeable = False
    return x


def _scalar(x):
    return np.array(x)[()]


def _big_endian(x):
    return np.array(x, np.asarray(x).dtype.newbyteorder(">"))


FORMS = {
    "fortran": (lambda x: np.array(x, order="F"), _scalar),
    "strided": (lambda x: np.stack([x, x], -1)[..., 0], _scalar),
    "backwards": (lambda x: np.flip(np.flip(x).copy()), np.array),
    "big-endian": (_big_endian, _big_endian),
    "read-only": (_read_only, _read_only),
    "list": (lambda x: x.tolist(), lambda x: np.float32(x) if type(x) is float else _scalar(x)),
}
