"""Pickling an object without the data of its large GPU arrays, and unpickling it around copies of them.

A copy is what the library's own pickle would give. That of a CuPy array is contiguous, on the current GPU. A tensor
is pickled by PyTorch, and only its storage is left out: all of it, and its copy is on the GPU of the same number.
"""

import copyreg
import functools
import gc
import importlib
import io
import pickle
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

#: A smaller array is pickled, which takes less than a call on the GPUs.
SMALLEST_BYTES = 64 << 10
#: Objects that need no search.
PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, np.ndarray, *np.sctypeDict.values()})

_QUICK_PICKLE_BYTES = 1024
_LONGEST_FRAME = 128 << 10  # a longer part of a pickle is one buffer, which the pickler has not copied


class Outline(NamedTuple):
    """A contiguous GPU array without its data."""

    library: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    ordinal: int = 0  # of a tensor's GPU
    storage_dtype: str = ""  # if it is a tensor of the bytes of a storage
    is_transposed: bool = False  # if what was pickled is in Fortran order

    def empty(self) -> Any:
        """Return such an array on the current GPU."""
        library = importlib.import_module(self.library)
        if self.library == "cupy":
            return library.empty(self.shape, self.dtype)
        if self.ordinal >= library.cuda.device_count():
            raise RuntimeError(f"a tensor was sent from cuda:{self.ordinal}, which this process does not have")
        return library.empty(self.shape, dtype=getattr(library, self.dtype), device="cuda")

    def copy(self, array: Any) -> Any:
        """Queue a copy of such an array."""
        return array.copy() if self.library == "cupy" else array.clone()

    def finish(self, array: Any) -> Any:
        """Return what was pickled, given an array that has its data. It is complete for every stream."""
        library = sys.modules[self.library]
        if self.library == "cupy":
            library.cuda.get_current_stream().synchronize()
            return array.T if self.is_transposed else array
        array = array.to(library.device("cuda", self.ordinal))
        library.cuda.current_stream(self.ordinal).synchronize()
        if not self.storage_dtype:
            return array
        dtype = getattr(library, self.storage_dtype)
        return library.TypedStorage(wrap_storage=array.untyped_storage(), dtype=dtype, _internal=True)


class Pickle(NamedTuple):
    """What mpi4py is given in place of an object that holds large GPU arrays."""

    owner: int  # a rank
    data: bytes  # a pickle that refers to the pieces by index
    pieces: list[Any]  # an Outline for each such array, and the smaller arrays themselves
    whole: Outline | None  # if the object is one plain array

    @property
    def outlines(self) -> list[Outline]:
        return [piece for piece in self.pieces if type(piece) is Outline]

    def open(self, arrays: list[Any]) -> Any:
        """Return the object, given an array with the data for each outline."""
        given = iter(arrays)
        pieces = [piece.finish(next(given)) if type(piece) is Outline else piece for piece in self.pieces]
        return _Unpickler(self.data, pieces).load()


class OnUnpickling:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def pack(obj: Any, owner: int, smallest: int = SMALLEST_BYTES) -> tuple[Any, list[Any]]:
    """Return a Pickle and the arrays of its outlines; or something that is unpickled as `obj`, and no arrays."""
    if _is_flat(obj) or not (kinds := _array_types()) or not has_standard_pickle():
        return obj, []
    parts, found = _dump(obj, kinds)
    if not found:
        return OnUnpickling(pickle.loads, b"".join(parts)) if _is_slow_to_pickle(parts) else obj, []
    arrays = [_contiguous(each, smallest) for each in found]
    if all(array is None for array in arrays):
        return obj, []
    pieces = [each if array is None else _outline(array, each) for each, array in zip(found, arrays, strict=True)]
    data = b"".join(part.raw() if isinstance(part, pickle.PickleBuffer) else part for part in parts)
    whole = pieces[0] if obj is arrays[0] else _outline(obj, obj) if _is_plain_tensor(obj) else None
    return Pickle(owner, data, pieces, whole), [array for array in arrays if array is not None]


def has_standard_pickle() -> bool:
    """Say whether `MPI.pickle` has its default functions, for which it has no attributes."""
    held = gc.get_referents(MPI.pickle)
    return pickle.dumps in held and pickle.loads in held


def _is_flat(obj: Any) -> bool:
    """Say whether it is plain, or one container of plain objects."""
    kind = type(obj)
    if kind is dict or kind is list or kind is tuple:
        return PLAIN.issuperset(map(type, obj.values() if kind is dict else obj))
    return kind in PLAIN


def _array_types() -> list[type]:
    """Return the types that hold the data in a pickle, for each library that may have GPU arrays."""
    kinds = []
    if ndarray := getattr(sys.modules.get("cupy"), "ndarray", None):
        kinds.append(ndarray)
    if (is_started := getattr(sys.modules.get("torch.cuda"), "is_initialized", None)) and is_started():
        kinds.append(sys.modules["torch"].TypedStorage)
    return kinds


def _dump(obj: Any, kinds: list[type]) -> tuple[list[Any], list[Any]]:
    """Return the parts of a pickle, and the objects of some types, which it leaves out."""
    parts: list[Any] = []
    found: list[Any] = []

    def leave_out(array: Any) -> tuple[Any, ...]:
        found.append(array)
        return _piece, (len(found) - 1,)

    pickler = pickle.Pickler(SimpleNamespace(write=parts.append), MPI.pickle.PROTOCOL)
    pickler.dispatch_table = dict.fromkeys(kinds, leave_out) | copyreg.dispatch_table
    pickler.dump(obj)
    return parts, found


def _is_slow_to_pickle(parts: list[Any]) -> bool:
    """Say whether a pickle is of many small objects, so that copying it takes less than making it again."""
    if len(parts) == 1:
        return len(parts[0]) > _QUICK_PICKLE_BYTES
    return all(type(part) is bytes and len(part) < _LONGEST_FRAME for part in parts)


def _contiguous(found: Any, smallest: int) -> Any:
    """Return a contiguous array with the data of a CuPy array or a storage, or None if that is to be pickled."""
    if _is_cupy(found):
        if found.nbytes < smallest or found.dtype.kind not in "biufc" or not found.dtype.isnative:
            return None
        if found.data.device_id != sys.modules["cupy"].cuda.runtime.getDevice():
            return None
        if _stays_in_fortran_order(found):
            return found.T
        return found if found.flags.c_contiguous else found.copy(order="C")
    torch, storage = sys.modules["torch"], found._untyped_storage
    if storage.device.type != "cuda" or storage.nbytes() < smallest:
        return None
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _stays_in_fortran_order(array: Any) -> bool:
    return bool(array.flags.f_contiguous and not array.flags.c_contiguous and _cupy_pickles_order())


@functools.cache
def _cupy_pickles_order() -> bool:
    """Older releases give C order."""
    return bool(pickle.loads(pickle.dumps(sys.modules["cupy"].empty((2, 2), order="F"))).flags.f_contiguous)


def _outline(array: Any, found: Any) -> Outline:
    if _is_cupy(array):
        is_transposed = _stays_in_fortran_order(found)
        return Outline("cupy", array.shape, _name(array.dtype), array.nbytes, is_transposed=is_transposed)
    storage_dtype = "" if found is array else _name(found.dtype)
    return Outline("torch", tuple(array.shape), _name(array.dtype), array.nbytes, array.get_device(), storage_dtype)


@functools.cache
def _name(dtype: Any) -> str:
    """Asking NumPy for one takes microseconds."""
    return str(dtype).removeprefix("torch.")


def _is_cupy(array: Any) -> bool:
    return type(array) is getattr(sys.modules.get("cupy"), "ndarray", None)


def _is_plain_tensor(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    if not torch or type(obj) is not torch.Tensor or obj.layout is not torch.strided or obj.is_nested:
        return False
    return obj.is_cuda and obj.is_contiguous() and not (obj.requires_grad or obj.is_conj() or obj.is_neg())


def _piece(index: int) -> Any:
    """Only a name in pickles, for which _Unpickler puts a look-up."""
    raise pickle.UnpicklingError(f"piece {index} is not in this pickle, but in its Pickle")


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, pieces: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._pieces = pieces

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _piece.__name__):
            return self._pieces.__getitem__
        return super().find_class(module, name)
