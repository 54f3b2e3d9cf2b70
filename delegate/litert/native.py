"""LiteRT's subgraphs and tensors as Python objects, and the callbacks through which it calls us.

Only this module follows LiteRT's pointers.
"""

import ctypes
import itertools
import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from ctypes import Structure, byref, c_int, c_size_t, c_void_p, sizeof
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Protocol, TypeVar

import cffi
import numpy as np

from delegate.errors import DelegateError, InputError, UnsupportedError
from delegate.ir.tensors import Array, DType, format_shape
from delegate.litert import abi

Dims = tuple[int, ...]
_Struct = TypeVar("_Struct", bound=Structure)
_Owner = TypeVar("_Owner", "Claimant", "Kernel")

_CHUNK = 16384
"""What any pipe holds without blocking."""
_ffi = cffi.FFI()
_libc = ctypes.CDLL(None)
_libc.malloc.restype = c_void_p
_libc.malloc.argtypes = [c_size_t]
_libc.write.restype = ctypes.c_ssize_t
_libc.write.argtypes = [c_int, c_void_p, c_size_t]


class LayoutError(UnsupportedError):
    def __init__(self, what: str) -> None:
        super().__init__(f"this build of LiteRT has other C layouts than the plug-in's: {what}")


@dataclass(frozen=True)
class Subset:
    """Nodes that LiteRT would replace by one, and the tensors that it wants of them."""

    nodes: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class NodeFacts:
    code: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class TensorFacts:
    type: str | None
    """None for a type that is newer than our table."""
    is_variable: bool
    shape: Dims | None
    """That of a constant. Others may have been resized."""


class Subgraph:
    """One `TfLiteContext`. Valid only during the callback that was given it."""

    def __init__(self, address: int) -> None:
        self._address = address
        self._context = abi.TfLiteContext.from_address(address)

    def shape(self, index: int) -> Dims:
        return _ints(self._tensor(index).dims)

    def fixed_bytes(self, index: int) -> bytes | None:
        """The data of a tensor that its writer has set while preparing, as SHAPE does."""
        tensor = self._tensor(index)
        is_set = tensor.allocation_type == abi.FIXED_AT_PREPARE and tensor.data
        return ctypes.string_at(tensor.data, tensor.bytes) if is_set else None

    def read(self, index: int, dtype: DType) -> Array:
        """A copy, since a device may keep what it is given."""
        tensor = self._tensor(index)
        shape = _ints(tensor.dims)
        size = math.prod(shape) * dtype.itemsize
        if size and (size > tensor.bytes or not tensor.data):
            raise InputError(f"LiteRT holds no data for tensor {index}")
        return np.ndarray(shape, dtype, ctypes.string_at(tensor.data, size) if size else b"")

    def write(self, index: int, array: Array) -> None:
        tensor = self._tensor(index)
        if tensor.allocation_type == abi.DYNAMIC:
            self.resize(index, array.shape)
        size = array.nbytes
        shape = _ints(tensor.dims)
        if shape != array.shape or (size and (size > tensor.bytes or not tensor.data)):
            raise InputError(
                f"tensor {index} comes out as {format_shape(array.shape)}, but LiteRT has"
                f" {tensor.bytes:,} bytes of shape {format_shape(shape)} for it"
            )
        if size:
            ctypes.memmove(tensor.data, array.tobytes(), size)

    def resize(self, index: int, shape: Dims) -> None:
        """Also takes back what `fix` has said of the tensor."""
        if self._tensor(index).allocation_type == abi.FIXED_AT_PREPARE:
            self.defer(index)
        self._resize(index, shape)

    def defer(self, index: int) -> None:
        """Says that the tensor's shape is not known until it is written."""
        self._move_to_heap(index, abi.DYNAMIC)

    def fix(self, index: int, array: Array) -> None:
        """Sets the tensor while preparing, so that its readers can take it for a constant."""
        self._move_to_heap(index, abi.FIXED_AT_PREPARE)
        self._resize(index, array.shape)
        self.write(index, array)

    def _move_to_heap(self, index: int, kind: int) -> None:
        tensor = self._tensor(index)
        if tensor.allocation_type not in (abi.DYNAMIC, abi.FIXED_AT_PREPARE):
            tensor.data = None  # it pointed into the arena
        tensor.allocation_type = kind

    def _resize(self, index: int, shape: Dims) -> None:
        dims = _int_array(shape)
        owned = _libc.malloc(sizeof(dims))  # LiteRT frees it
        if not owned:
            raise MemoryError
        ctypes.memmove(owned, dims, sizeof(dims))
        if self._context.ResizeTensor(self._address, byref(self._tensor(index)), owned):
            raise InputError(f"LiteRT cannot resize tensor {index} to {format_shape(shape)}")

    def _tensor(self, index: int) -> abi.TfLiteTensor:
        # LiteRT moves the array when a kernel adds a tensor, so its address is never kept.
        return abi.TfLiteTensor.from_address(
            self._context.tensors + index * sizeof(abi.TfLiteTensor)
        )


class Offer:
    """A subgraph that LiteRT offers for delegation, before it is known to be the one expected.

    Memory is read through a pipe, so that a wild pointer is an error from the kernel, not a crash.
    """

    def __init__(self, address: int, delegate: int, pipe: tuple[int, int]) -> None:
        self._address = address
        self._delegate = delegate
        self._pipe = pipe
        self._context = self._struct(abi.TfLiteContext, address)
        if not abi.looks_like_context(self._context):
            raise LayoutError("TfLiteContext does not hold functions where they are expected")
        self.tensor_count: int = self._context.tensors_size

    def position(self, count: int) -> int | None:
        """Which subgraph this is. None unless there are `count`, and it is among them."""
        found = None
        for index in range(count):
            other = c_void_p()
            if self._context.AcquireSubgraphContext(self._address, index, byref(other)):
                return None
            self._context.ReleaseSubgraphContext(self._address, index)
            found = index if other.value == self._address else found
        return found

    def tensor(self, index: int) -> TensorFacts:
        tensor = self._tensor(index)
        if not 0 <= tensor.allocation_type < 16 or not 0 <= tensor.type < 64:
            raise LayoutError(f"tensor {index} has no valid type")
        shape = self._ints(tensor.dims)
        is_constant = tensor.allocation_type == abi.MAPPED
        name = abi.TYPES[tensor.type] if tensor.type < len(abi.TYPES) else None
        return TensorFacts(name, tensor.is_variable, shape if is_constant else None)

    def nodes(self) -> dict[int, NodeFacts]:
        """Those in the execution plan, by index."""
        plan = c_void_p()
        node = c_void_p()
        registration = c_void_p()
        _require(self._context.GetExecutionPlan(self._address, byref(plan)), "list its nodes")
        found = {}
        for index in self._ints(plan.value):
            get = self._context.GetNodeAndRegistration
            _require(get(self._address, index, byref(node), byref(registration)), "show a node")
            fields = self._struct(abi.TfLiteNode, node.value)
            code = self._struct(abi.TfLiteRegistration, registration.value).builtin_code
            found[index] = NodeFacts(code, self._ints(fields.inputs), self._ints(fields.outputs))
        return found

    def is_loaded_from(self, content: bytes, index: int, field: str, offset: int) -> bool:
        """Whether LiteRT's file is `content`. The tensor's field points `offset` bytes into it."""
        start = (getattr(self._tensor(index), field) or 0) - offset
        parts = ((at, content[at : at + _CHUNK]) for at in range(0, len(content), _CHUNK))
        return all(self._peek(start + at, len(part)) == part for at, part in parts)

    def preview(self, nodes: Sequence[int]) -> list[Subset]:
        """How LiteRT would group these nodes, in running order."""
        first = c_void_p()
        count = c_int()
        preview = self._context.PreviewPartitioning
        _require(preview(self._address, _int_array(nodes), byref(first), byref(count)), "group")
        addresses = (
            (first.value or 0) + i * sizeof(abi.TfLiteDelegateParams) for i in range(count.value)
        )
        groups = (self._struct(abi.TfLiteDelegateParams, address) for address in addresses)
        return [Subset(self._ints(group.nodes), self._ints(group.outputs)) for group in groups]

    def replace(self, nodes: Sequence[int], kernels: dict[Subset, "Kernel"]) -> None:
        """Hands the nodes to a kernel for each of the subsets that `preview` gave."""
        _replacing[self._address] = kernels
        try:
            replace = self._context.ReplaceNodeSubsets
            status = replace(self._address, _REGISTRATION, _int_array(nodes), self._delegate)
        finally:
            del _replacing[self._address]
            error = _init_errors.pop(self._address, None)
        if error is not None:
            raise error
        _require(status, "replace")

    def _tensor(self, index: int) -> abi.TfLiteTensor:
        return self._struct(
            abi.TfLiteTensor, (self._context.tensors or 0) + index * sizeof(abi.TfLiteTensor)
        )

    def _ints(self, address: int | None) -> tuple[int, ...]:
        size = c_int.from_buffer_copy(self._read(address, sizeof(c_int))).value
        if not 0 <= size < 2**24:
            raise LayoutError(f"an array has the length {size}")
        return tuple(memoryview(self._read(address, (size + 1) * sizeof(c_int))).cast("i")[1:])

    def _struct(self, kind: type[_Struct], address: int | None) -> _Struct:
        return kind.from_buffer_copy(self._read(address, sizeof(kind)))

    def _read(self, address: int | None, size: int) -> bytes:
        parts = []
        for at in range(0, size, _CHUNK):
            parts.append(self._peek((address or 0) + at, min(size - at, _CHUNK)))
            if len(parts[-1]) < min(size - at, _CHUNK):
                raise LayoutError("a pointer leads nowhere")
        return b"".join(parts)

    def _peek(self, address: int, size: int) -> bytes:
        """As much of that memory as exists."""
        count = _libc.write(self._pipe[1], address, size)
        return os.read(self._pipe[0], count) if count > 0 else b""


class Kernel(Protocol):
    """What stands for a subset of nodes in one interpreter."""

    def prepare(self, subgraph: Subgraph) -> None: ...
    def invoke(self, subgraph: Subgraph) -> None: ...
    def failed(self, error: BaseException) -> None: ...


class Claimant(Protocol):
    def claim(self, offer: Offer) -> None: ...
    def failed(self, error: BaseException) -> None: ...


def register(claimant: Claimant) -> int:
    """The address of a `TfLiteDelegate` that calls `claimant` for as long as that lives.

    LiteRT never says when it is done with the address. So it is never freed, only used again.
    """
    try:
        address = _vacant.popleft()
    except IndexError:
        struct = abi.TfLiteDelegate(prepare=_CLAIM, flags=abi.ALLOW_DYNAMIC_TENSORS)
        address = ctypes.addressof(_immortal(struct))
    _claimants[address] = claimant
    weakref.finalize(claimant, _vacant.append, address).atexit = False
    return address


def _ints(address: int) -> tuple[int, ...]:
    return tuple((c_int * c_int.from_address(address).value).from_address(address + sizeof(c_int)))


def _int_array(values: Iterable[int]) -> ctypes.Array[c_int]:
    listed = list(values)
    return (c_int * (len(listed) + 1))(len(listed), *listed)


def _require(status: int, action: str) -> None:
    if status != abi.OK:
        raise DelegateError(f"LiteRT has refused the plug-in's request to {action}")


def _immortal(value: Any) -> Any:
    """An interpreter can outlive every Python object, even this module at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _report(context: int, owner: Claimant | Kernel | None, error: BaseException) -> None:
    if owner is not None:
        owner.failed(error)
    fields = abi.TfLiteContext.from_address(context)
    if abi.looks_like_context(fields):
        # A format with no arguments is passed alike whether or not a function is variadic.
        text = f"{type(error).__name__}: {error}\n".replace("%", "%%")
        fields.ReportError(context, text.encode(errors="backslashreplace"))


def _exported(
    signature: str, function: Callable[..., Any], on_error: Callable[..., None], **error: int
) -> int:
    """A C function's address. If `function` raises, `on_error` gets that and its arguments.

    No `try` would do: Ctrl-C during LiteRT's own work is raised on entering the function. ctypes
    would then return an undefined status, which may well be OK, where cffi returns `error`.
    """

    def handle(kind: object, raised: BaseException, traceback: TracebackType) -> None:
        on_error(raised, **traceback.tb_frame.f_locals)

    callback = _immortal(_ffi.callback(signature, function, onerror=handle, **error))
    return int(_ffi.cast("uintptr_t", callback))


def _callback(
    find: Callable[[int], _Owner | None], work: Callable[[_Owner | None, int, int], None]
) -> int:
    def call(context: int, subject: int) -> int:
        work(find(subject), context, subject)
        return abi.OK

    def failed(error: BaseException, context: int, subject: int, **_: object) -> None:
        with suppress(BaseException):  # another signal: the message is lost, but the call fails
            _report(context, find(subject), error)

    return _exported(abi.CALL, call, failed, error=abi.ERROR)


def _claim(claimant: Claimant | None, context: int, delegate: int) -> None:
    if claimant is not None:
        pipe = os.pipe()
        try:
            claimant.claim(Offer(context, delegate, pipe))
        finally:
            os.close(pipe[0])
            os.close(pipe[1])


def _init(context: int, params: int, length: int) -> int:
    """Returns the key that LiteRT keeps as the node's `user_data`. It has no way to fail."""
    fields = abi.TfLiteDelegateParams.from_address(params)
    key = next(_keys)
    if kernel := _replacing[context].get(Subset(_ints(fields.nodes), _ints(fields.outputs))):
        _kernels[key] = kernel
    return key


def _init_failed(error: BaseException, context: int, key: int = 0, **_: object) -> None:
    _kernels.pop(key, None)
    _init_errors[context] = error


def _kernel(node: int) -> Kernel | None:
    return _kernels.get(abi.TfLiteNode.from_address(node).user_data)


def _calling(method: str) -> int:
    def work(kernel: Kernel | None, context: int, node: int) -> None:
        if kernel is None:
            raise LayoutError("a node that we have claimed is not one that was previewed")
        getattr(kernel, method)(Subgraph(context))

    return _callback(_kernel, work)


_claimants: weakref.WeakValueDictionary[int, Claimant] = weakref.WeakValueDictionary()
_vacant: deque[int] = deque()
_replacing: dict[int, dict[Subset, Kernel]] = {}
_init_errors: dict[int, BaseException] = {}
_kernels: dict[int, Kernel] = {}
_keys = itertools.count(1)


def _free(context: int, key: int, kernels: dict[int, Kernel] = _kernels) -> None:
    """It uses no globals, which may have been cleared."""
    kernels.pop(key, None)


def _free_failed(error: BaseException, context: int, key: int, kernels: dict[int, Kernel]) -> None:
    kernels.pop(key, None)
    raise error  # to be reported and ignored, as from any finalizer


_CLAIM = _callback(_claimants.get, _claim)
_REGISTRATION = _immortal(
    abi.TfLiteRegistration(
        init=_exported(abi.INIT, _init, _init_failed),
        free=_exported(abi.FREE, _free, _free_failed),
        prepare=_calling("prepare"),
        invoke=_calling("invoke"),
        custom_name=b"npu-delegate",
        version=1,
    )
)
