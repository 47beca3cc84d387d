"""A module's weights: an open file, and a copy of its data on each device that has run the module."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from cutlass_gen.core.errors import Error, InputError
from cutlass_gen.runtime import driver
from cutlass_gen.weights.layout import WeightsLayout
from cutlass_gen.weights.sources import Checkpoint, read_checkpoint

_CHUNK_BYTES = 2**26


def _written(layout: WeightsLayout, checkpoint: Checkpoint) -> IO[bytes]:
    """On disk, so that a model's weights are not in memory twice."""
    file = tempfile.TemporaryFile(prefix="cutlass-gen-")  # noqa: SIM115
    try:
        layout.write(file, checkpoint)
    except OSError as error:
        place = tempfile.gettempdir()
        raise Error(f"cannot write the weights to {place}: {error.strerror}; TMPDIR chooses another folder") from error
    return file


class Weights:
    """The file stays open, so it outlives the folder that it came from."""

    def __init__(self, layout: WeightsLayout, file: IO[bytes]) -> None:
        self._layout, self._file, self._lock = layout, file, threading.Lock()
        self._close = weakref.finalize(self, file.close)
        self._on_devices: dict[int, driver.DeviceBuffer] = {}
        self._on_host: NDArray[np.uint8] | None = None

    @classmethod
    def made_from(cls, layout: WeightsLayout, checkpoint: Checkpoint) -> "Weights":
        return cls(layout, _written(layout, checkpoint))

    @classmethod
    def read(cls, layout: WeightsLayout, path: Path) -> "Weights":
        if not path.is_file():
            raise InputError(f"{path.name}, which holds the weights, is missing")
        weights, size = cls(layout, path.open("rb")), path.stat().st_size
        if not layout.header.startswith(weights._bytes(0, min(size, len(layout.header)))):
            raise InputError(f"{path.name} belongs to another build")
        if size != layout.file_size:
            fault = "is truncated" if size < layout.file_size else "is too long"
            raise InputError(f"{path.name} {fault}: it has {size} bytes, not {layout.file_size}")
        return weights

    def _bytes(self, start: int, count: int) -> bytes:
        if len(data := os.pread(self._file.fileno(), count, start)) < count:
            raise InputError("weights: their file was truncated after it was opened")
        return data

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        end = self._layout.file_size if end is None else end
        return (self._bytes(own, min(_CHUNK_BYTES, end - own)) for own in range(start, end, _CHUNK_BYTES))

    def _upload(self, buffer: driver.DeviceBuffer, stream: int) -> None:
        for index, chunk in enumerate(self.chunks(len(self._layout.header))):
            buffer.upload(np.frombuffer(chunk, np.uint8), stream, index * _CHUNK_BYTES)

    def on_device(self, device: int, stream: int) -> int:
        """Their address. The device must be the current one."""
        if device not in self._on_devices:
            if stream and driver.is_capturing(stream):
                raise InputError("stream: the first call copies the weights to the GPU, so make one before capturing")
            with self._lock:
                if device not in self._on_devices:
                    self._upload(buffer := driver.DeviceBuffer(self._layout.size), stream)
                    self._on_devices[device] = buffer
        return self._on_devices[device].pointer

    def on_host(self) -> NDArray[np.uint8]:
        """A private mapping, so that updates do not reach the file."""
        with self._lock:
            if self._on_host is None:
                self._bytes(self._layout.file_size - 1, 1)  # A mapping would kill the process.
                self._on_host = np.memmap(self._file, np.uint8, "c")[len(self._layout.header) :]
            return self._on_host

    def _stored(self, name: str) -> Any:
        source, start = self._layout.used[name], len(self._layout.header) + self._layout.offsets[name]
        data = b"".join(self.chunks(start, start + source.dtype.bytes_for(int(np.prod(source.shape)))))
        return np.frombuffer(data, source.dtype.numpy).reshape(source.shape)

    def replace(self, given: object, strict: bool) -> None:
        """Nothing changes unless all of it can be read. Addresses stay, so a captured graph gets the new weights."""
        self._layout.check_names(checkpoint := read_checkpoint(given), strict)
        absent = (name for name, own in self._layout.used.items() if checkpoint.keys().isdisjoint(own.names))
        file = _written(self._layout, {name: partial(self._stored, name) for name in absent} | dict(checkpoint))
        with self._lock:
            self._close()
            self._file, self._close, self._on_host = file, weakref.finalize(self, file.close), None
            for device, buffer in self._on_devices.items():
                with driver.on_device(device):
                    driver.synchronise_device()
                    self._upload(buffer, 0)
