"""Reads a model file, and its tensors from the model or from external data files."""

from __future__ import annotations

import hashlib
import logging
import math
import os
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from polytape.op import Spec
from polytape_onnx._errors import ModelError, decode_text, error_context
from polytape_onnx._limits import MAX_AXES, MAX_FILE_BYTES, MAX_REREADS, check_limit
from polytape_onnx._ports import dtype_of

log = logging.getLogger("polytape")

_ALIGNMENT = 1 << 16  # The largest alignment that exporters pad external tensors to.


def read_model(path: Path) -> onnx.ModelProto:
    """Read a model without its external data."""
    _check_size(path.stat().st_size)
    return decode_model(path.read_bytes())


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ModelError(
            f"it has {size:,} bytes, but an ONNX model must be under 2 GiB. Store larger weights "
            "as external data, with onnx.save(..., save_as_external_data=True)"
        )


def decode_model(data: bytes) -> onnx.ModelProto:
    _check_size(len(data))
    if data.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer, not the model: run `git lfs pull`")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(
            f"it is truncated, damaged, nested too deep or not an ONNX model ({error})"
        ) from None


class TensorReader:
    """Converts TensorProtos to arrays. `path` is the model's file, if it has one."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._ends: dict[Path, int] = {}
        self._bytes_read = Counter[Path]()
        self._digests: dict[Path, str] = {}

    def read(self, name: str, tensor: onnx.TensorProto) -> np.ndarray:
        check_limit(len(tensor.dims), MAX_AXES, f"axes of the tensor {name!r}")
        spec = Spec(tuple(tensor.dims), dtype_of(tensor.data_type))
        with error_context(f"the tensor {name!r}, {spec}"):
            if min(spec.shape, default=0) < 0:
                raise ModelError("a size is negative")
            data = None
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                entries = {
                    x.key: decode_text(x.value, f"its {x.key}") for x in tensor.external_data
                }
                data = self._external(spec, entries)
            try:
                if data is not None:
                    return data.view(spec.dtype).reshape(spec.shape)
                return onnx.numpy_helper.to_array(tensor)
            except (TypeError, ValueError) as error:
                raise ModelError(f"its data does not fit its type ({error})") from None

    def warn_of_unused_data(self) -> None:
        """Warn of data files that are too long. It is not an error, as models can share a file."""
        for file, end in self._ends.items():
            size, padded = file.stat().st_size, math.ceil(end / _ALIGNMENT) * _ALIGNMENT
            if size > end and size != padded:
                log.warning(
                    "%s has %d bytes, but %s reads only up to byte %d: is it another model's data?",
                    *(file, size, self._path, end),
                )

    def _external(self, spec: Spec, entries: dict[str, str]) -> np.ndarray:
        file = self._locate(entries.get("location", ""))
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", spec.nbytes))
        except ValueError as error:
            raise ModelError(f"its offset or length in {file} is not a number ({error})") from None
        if length != spec.nbytes or offset < 0:
            raise ModelError(
                f"it takes {spec.nbytes} bytes, but the model gives it {length} "
                f"at byte {offset} of {file}"
            )
        if not os.path.isfile(file):
            raise ModelError(f"its external data file {file} is missing")
        size = file.stat().st_size
        if size < offset + length:
            raise ModelError(
                f"its external data file {file} is truncated or another model's: "
                f"it has {size} bytes, but the tensor ends at byte {offset + length}"
            )
        real = file.resolve()
        self._bytes_read[real] += length
        if self._bytes_read[real] > MAX_REREADS * size:
            raise ModelError(f"the tensors overlap, and read {file} over {MAX_REREADS} times")
        if "checksum" in entries and entries["checksum"].lower() != self._digest(real):
            raise ModelError(
                f"its external data file {file} is damaged or another model's: "
                "its SHA-1 checksum is not the one in the model"
            )
        self._ends[file] = max(self._ends.get(file, 0), offset + length)
        return np.fromfile(file, np.uint8, length, offset=offset)

    def _locate(self, location: str) -> Path:
        if self._path is None:
            raise ModelError(f"its data is in the file {location!r}: load the model by its path")
        if not location or "\0" in location:
            raise ModelError(f"its external data has no valid location: {location!r}")
        folder = self._path.parent
        # In Hugging Face's cache, the model and its data are both symlinks into one blob folder.
        allowed_folders = (folder.resolve(), self._path.resolve().parent)
        target = Path(os.path.realpath(folder / location))
        escapes = Path(location).anchor or ".." in Path(os.path.normpath(location)).parts
        if escapes or not any(target.is_relative_to(home) for home in allowed_folders):
            raise ModelError(f"its external data, {location!r}, is outside the model's folder")
        return folder / location

    def _digest(self, file: Path) -> str:
        if file not in self._digests:
            with file.open("rb") as stream:
                self._digests[file] = hashlib.file_digest(stream, "sha1").hexdigest()
        return self._digests[file]
