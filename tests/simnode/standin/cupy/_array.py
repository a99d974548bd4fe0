"""The array. NumPy does its index arithmetic at once, and its real arithmetic on the stream's thread."""

import math
import operator

import numpy as np

from tests.simnode import events, residency, state, streams
from tests.simnode.addresses import Access

from . import _dlpack, cuda

_NOWHERE = 1 << 44  # stands for a null pointer, which NumPy would replace


class ndarray:
    __module__ = "cupy"
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.shape = tuple(map(int, shape)) if np.iterable(shape) else (int(shape),)
        self.dtype, self.base = np.dtype(dtype), None
        self.ndim, self.size, self.itemsize = len(self.shape), math.prod(self.shape), self.dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self.data = cuda.alloc(self.nbytes) if memptr is None else memptr
        if strides is None:
            inner = (self.shape[:i] if order == "F" else self.shape[i + 1 :] for i in range(self.ndim))
            strides = (self.itemsize * math.prod(lengths) for lengths in inner)
        self.strides = tuple(strides)

    def _outline(self):
        """Return a NumPy array of this layout, which keeps self alive and must never be read."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}"}
        holder = _Holder()
        holder.array = self
        holder.__array_interface__ = {**interface, "data": (self.data.ptr or _NOWHERE, False), "version": 3}
        return np.asarray(holder).view(self.dtype)

    def _viewed(self, change):
        outline = self._outline()
        changed = change(outline)
        offset = changed.ctypes.data - outline.ctypes.data if changed.size else 0
        view = ndarray(changed.shape, changed.dtype, self.data + offset, changed.strides)
        view.base = self if self.base is None else self.base
        return view

    def _memory(self, access, write=False):
        if self.size and self.data.device_id != cuda._context().ordinal:
            raise ValueError(f"the array is on device {self.data.device_id}, which is not the current one")
        layout = self.data.ptr, self.shape, self.strides, self.dtype
        return access.array(*layout, write=write, alignment=self.dtype.alignment)

    device = property(lambda self: self.data.device)
    flags = property(lambda self: self._outline().flags)
    _c_contiguous = property(lambda self: self.flags.c_contiguous)
    T = property(lambda self: self.transpose())
    real = property(lambda self: self._viewed(np.real))
    imag = property(lambda self: self._viewed(np.imag) if self.dtype.kind == "c" else compute(np.imag, self))

    def transpose(self, *axes):
        return self._viewed(lambda outline: outline.transpose(*axes))

    def swapaxes(self, first, second):
        return self._viewed(lambda outline: outline.swapaxes(first, second))

    def squeeze(self, axis=None):
        return self._viewed(lambda outline: outline.squeeze(axis))

    def view(self, dtype=None):
        return self._viewed(lambda outline: outline.view(self.dtype if dtype is None else dtype))

    def reshape(self, *shape):
        source = self if self.flags.c_contiguous or self.ndim == 1 else self.copy()
        return source._viewed(lambda outline: outline.reshape(*shape))

    def ravel(self):
        return self.reshape(-1)

    def __getitem__(self, key):
        parts = key if isinstance(key, tuple) else (key,)
        if all(part is None or part is ... or isinstance(part, int | np.integer | slice) for part in parts):
            parts += () if any(part is ... for part in parts) else (...,)
            return self._viewed(lambda outline: outline[parts])
        return upload(self.get()[tuple(part.get() if isinstance(part, ndarray) else part for part in parts)])

    def __setitem__(self, key, value):
        queue(lambda target, key, value: target.__setitem__(key, value), self, key, value)

    def fill(self, value):
        self[...] = value

    def set(self, array, stream=None):
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError("the arrays differ in shape or dtype")
        with self.device, stream or cuda.get_current_stream():
            _with_padding(self)[...] = _with_padding(array)

    def get(self, stream=None, order="C", out=None):
        out = np.empty(self.shape, self.dtype, order) if out is None else out
        with self.device, stream or cuda.get_current_stream() as current:
            access = Access(cuda._context(), "a CuPy copy")
            source = self._memory(access)
            streams.for_work(current.ptr).submit(lambda: np.copyto(*map(_with_padding, (out, source))), access.regions)
            with state.blocking_call:
                current.synchronize()
        return out

    def astype(self, dtype, order="C", copy=True):
        if not copy and self.dtype == dtype:
            return self
        result = ndarray(self.shape, dtype, order=order)
        if self.dtype == dtype:
            _with_padding(result)[...] = _with_padding(self)
        else:
            result[...] = self
        return result

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def __len__(self):
        return len(self._outline())

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *arguments, out=(None,), **options):
        return compute(getattr(ufunc, method), *arguments, out=out[0], **options)

    def __reduce__(self):
        return upload, (self.get(order="F" if self.flags.fnc else "C"),)

    @property
    def __cuda_array_interface__(self):
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self.data.ptr if self.size else 0, False),
            "strides": None if self.flags.c_contiguous else self.strides,
            "stream": cuda.get_current_stream().ptr or streams.LEGACY,
            "version": 3,
        }

    def __dlpack_device__(self):
        managed = isinstance(self.data.mem, cuda.ManagedMemory)
        return _dlpack.CUDA_MANAGED if managed else _dlpack.CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if stream == 0 or copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("cannot export to that stream or device, or as a copy")
        if stream != -1:
            with self.device:
                order_streams(cuda.get_current_stream().ptr, stream)
        return _dlpack.export(self._outline(), self.__dlpack_device__(), max_version)


class _Holder:
    pass


def _with_padding(array):
    """Return a view whose copy takes every byte. NumPy copies a record field by field."""
    return array.view(f"V{array.itemsize}") if array.dtype.names else array


def order_streams(first, then):
    if (first or streams.LEGACY) != (then or streams.LEGACY):
        event = events.Event(cuda._context(), timed=False)
        event.record(streams.for_work(first))
        event.hold(streams.for_work(then))


def _mapped(value, change):
    if isinstance(value, tuple | list):
        return type(value)(_mapped(each, change) for each in value)
    if isinstance(value, np.ndarray):
        return value.copy()
    return change(value) if isinstance(value, ndarray) else value


def queue(function, target, *arguments):
    """Run function(target, *arguments) on NumPy views, in the order of the current stream."""
    access = Access(cuda._context(), "a CuPy kernel")
    views = target._memory(access, write=True), *_mapped(arguments, lambda array: array._memory(access))

    def run():
        with np.errstate(all="ignore"):
            function(*views)

    streams.for_work(cuda.get_current_stream().ptr).submit(residency.kernel(access.gpu, run), access.regions)


def compute(function, *arguments, out=None, **options):
    """Queue any NumPy function whose result has a shape that does not depend on the data."""
    if any(isinstance(each, np.ndarray) and each.ndim for each in arguments):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if out is None:
        blanks = _mapped(arguments, lambda array: np.broadcast_to(np.zeros((), array.dtype), array.shape))
        with np.errstate(all="ignore"):
            model = np.asarray(function(*blanks, **options))
        out = ndarray(model.shape, model.dtype)
    queue(lambda target, *views: np.copyto(target, function(*views, **options)), out, *arguments)
    return out


def upload(array):
    array = np.asarray(array)
    result = ndarray(array.shape, array.dtype, order="F" if array.flags.fnc else "C")
    result.set(array)
    return result


def _add_methods():
    def method(function):
        return lambda *arguments, **options: compute(function, *arguments, **options)

    def on_host(name):
        return lambda self, *arguments: getattr(self.get(), name)(*arguments)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
        function = getattr(operator, f"__{name}__")
        setattr(ndarray, f"__{name}__", method(function))
        setattr(ndarray, f"__r{name}__", method(lambda a, b, function=function: function(b, a)))
        setattr(ndarray, f"__i{name}__", lambda a, b, function=function: compute(function, a, b, out=a))
    for name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "abs", "invert"):
        setattr(ndarray, f"__{name}__", method(getattr(operator, f"__{name}__")))
    for name in ("sum", "prod", "min", "max", "mean", "std", "all", "any", "dot", "conj", "cumsum", "argmax"):
        setattr(ndarray, name, method(getattr(np, name)))
    for name in ("__bool__", "__int__", "__float__", "__complex__", "__repr__", "__str__", "__format__"):
        setattr(ndarray, name, on_host(name))
    ndarray.item, ndarray.tolist, ndarray.tobytes = on_host("item"), on_host("tolist"), on_host("tobytes")


_add_methods()
