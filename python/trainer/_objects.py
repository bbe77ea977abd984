"""The user's objects in a file. Arrays lie after the pickle, and all processes map the one copy."""

import io
import mmap
import pickle
import random
import struct
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

_PLACE = struct.Struct("<QQ")
_ALIGNMENT = 64
_SMALL_BYTES = 1024
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def _tensor(storage: np.ndarray[Any, Any], dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(torch.from_numpy(storage).untyped_storage(), *layout)


def _mapped(file: str, offset: int, length: int, *layout: Any) -> np.ndarray[Any, Any]:
    shape, dtype, start, strides = layout
    return np.ndarray(
        shape, dtype, np.memmap(file, np.uint8, "c", offset, (length,)), start, strides
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        self.buffers: list[memoryview] = []
        self.storages: dict[tuple[int, int], np.ndarray[Any, Any]] = {}
        self.generators: list[Any] = []
        super().__init__(file, protocol=5, buffer_callback=self.keep_inside)

    def keep_inside(self, buffer: pickle.PickleBuffer) -> bool:
        is_small = buffer.raw().nbytes < _SMALL_BYTES
        if not is_small:
            self.buffers.append(buffer.raw())
        return is_small

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _GENERATORS):
            self.generators.append(obj)
        elif type(obj) is torch.Tensor and obj.layout == torch.strided and obj.numel():
            storage = obj.untyped_storage()
            # Slices of one NumPy array are storages that may start at one address.
            key = storage.data_ptr(), storage.nbytes()
            if key not in self.storages:
                whole = torch.empty(0, dtype=torch.uint8, device=obj.device).set_(storage)
                self.storages[key] = whole.cpu().numpy()
            layout = obj.storage_offset(), obj.shape, obj.stride()
            return _tensor, (self.storages[key], obj.dtype, *layout)
        elif isinstance(obj, np.memmap) and obj.filename and obj.mode != "c":
            whole_map = obj
            while isinstance(whole_map.base, np.memmap):
                whole_map = whole_map.base
            start = obj.ctypes.data - whole_map.ctypes.data
            if 0 <= start < whole_map.nbytes and Path(obj.filename).exists():
                place = str(obj.filename), whole_map.offset, whole_map.nbytes
                return _mapped, (*place, obj.shape, obj.dtype, start, obj.strides)
        return super().reducer_override(obj)


def dump(objects: Any, path: Path) -> None:
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(objects)
    # The memo makes these the very generators that the objects hold.
    pickler.dump(list(pickler.generators))
    with path.open("wb") as file:
        places = []
        for part in [pickled.getbuffer(), *pickler.buffers]:
            places.append(
                _PLACE.pack(file.seek(-file.tell() % _ALIGNMENT, io.SEEK_CUR), part.nbytes)
            )
            file.write(part)
        file.write(b"".join(places) + _PLACE.pack(file.tell(), len(places)))


def load(path: Path) -> tuple[Any, list[Any]]:
    """Also gives the random generators among them."""
    with path.open("rb") as file:
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    table, _ = _PLACE.unpack(whole[-_PLACE.size :])
    pickled, *buffers = (
        whole[at : at + size] for at, size in _PLACE.iter_unpack(whole[table : -_PLACE.size])
    )
    unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
    return unpickler.load(), unpickler.load()
