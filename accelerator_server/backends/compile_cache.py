"""Caches a compiler's answers.

They are kept in the user's cache folder, under `npu-delegate/vela` or `npu-delegate/onnxruntime`,
by the hash of the file, the options and the versions. They hold figures and reasons, and never a
model or its compiled file.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import platformdirs

from delegate.cache_folder import CacheFolder
from delegate.device.protocol import Compilation
from delegate.errors import DeviceError, ModelError, ResultCode
from delegate.version import VERSION

_FORMAT_VERSION = 3


@dataclass(frozen=True)
class _CachedAnswer:
    compilation: Compilation | None = None
    failure: str = ""
    at_fault: tuple[int, ...] = ()


def cached_compilation(
    compile_file: Callable[[bytes], Compilation],
    content: bytes,
    *,
    folder_name: str,
    settings: tuple[object, ...],
    figures_only: bool,
) -> Compilation:
    """`settings` is all else that the answer depends on. A call for the file always compiles."""
    question = (_FORMAT_VERSION, VERSION, *settings)
    key = hashlib.sha256(hashlib.sha256(content).digest() + repr(question).encode()).hexdigest()
    cache = _cache(folder_name)
    if cached := cache.read(key, _CachedAnswer):
        if cached.compilation is None:
            raise DeviceError(ResultCode.OP_FAILED, cached.failure, operations=cached.at_fault)
        if figures_only:
            return cached.compilation
    try:
        compilation = compile_file(content)
    except ModelError as error:
        raise DeviceError(ResultCode.BAD_DATA, f"the file to compile: {error}") from None
    except DeviceError as error:
        if error.operations:  # bisection has seen it fail again
            cache.write(key, _CachedAnswer(None, error.message, tuple(error.operations)))
        raise
    figures = replace(compilation, content=b"")
    cache.write(key, _CachedAnswer(figures))
    cache.evict()
    return figures if figures_only else compilation


def _cache(folder_name: str) -> CacheFolder:
    ours = platformdirs.user_cache_path("npu-delegate")
    with suppress(OSError):
        ours.mkdir(mode=0o700, parents=True)  # reasons name the tensors of users' models
    return CacheFolder(ours / folder_name)
