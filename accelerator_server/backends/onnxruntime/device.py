"""The `onnxruntime` device: it writes each model as ONNX, and has one execution provider run that.

That is the CPU provider, unless `--onnxruntime-provider` names another. `--onnxruntime-library`
loads a plug-in provider, and `--onnxruntime-option` sets a provider's options. They are given on
the server's command line alone, and never by a client.

A support query has the provider compile all the operations at once, in a child process. Those with
a node that it leaves to the CPU provider are refused, with its reason if it gives one. If it fails
or crashes on the whole graph, the graph is halved until the operation at fault is found. A prepared
model runs on the provider alone, with ONNX Runtime's fallback to the CPU turned off.

The stated tolerance is that of the CPU provider. It does not cover the 16-bit ops that our kernels
interpolate as LiteRT does, such as LOG.

`compile` has the provider compile a whole ONNX file. If the provider has a context binary, the
result is an ONNX file with that in EPContext nodes, beside any nodes that are left to the CPU.
Otherwise it is the file that was given. Nodes with a known fault stay on the CPU. There are no
cycles or figures of memory. A file with external data or EPContext nodes is refused. Answers are
cached as Vela's are.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from accelerator_server.backends.compile_cache import cached_compilation
from accelerator_server.backends.onnxruntime.compiling import ProviderJob
from accelerator_server.backends.onnxruntime.screening import screened
from accelerator_server.backends.onnxruntime.worker import (
    CONVERSIONS,
    CPU_PROVIDER,
    NodeAssignment,
    ProviderSetup,
    open_provider,
)
from accelerator_server.backends.runtime_device import RuntimeDevice, RuntimeObjection
from accelerator_server.backends.worker_process import WorkerProcess
from delegate.device.protocol import Compilation, DeviceInfo, DeviceTolerance, Reason
from delegate.errors import DeviceError, ResultCode
from delegate.formats.onnx.metadata import read_originals
from delegate.formats.onnx.writing.support import LEGALIZER
from delegate.formats.onnx.writing.writer import write
from delegate.formats.stored_file import FileStamp
from delegate.graph.graph import Graph, OriginalNode
from delegate.graph.linking import model_of
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import Array
from delegate.runtime.budget import Abandoned
from delegate.version import VERSION


class OnnxRuntimeDevice(RuntimeDevice):
    _legalizer = LEGALIZER
    _format = "onnx"

    def __init__(self, provider: ProviderSetup) -> None:
        self._provider = provider
        self._one_more_worker = threading.Lock()
        super().__init__(_new_worker(provider), provider.name)
        self._library_stamp = FileStamp.of(Path(provider.library)) if provider.library else None
        """Stands for the version of a plug-in provider."""

    def info(self) -> DeviceInfo:
        provider, version = self._provider.name, onnxruntime.__version__
        return DeviceInfo(
            "onnxruntime",
            description=f"ONNX Runtime {version} with {provider}",
            version=f"{VERSION} {version}",
            dynamic_shapes=provider == CPU_PROVIDER,
            limits=("ops: those that the provider takes when it is asked",),
            rounding="single",
            file_format="onnx",
            compiler=f"ONNX Runtime {version} with {provider}",
            tolerance=DeviceTolerance(steps=1, wide_steps=1, relative=1e-5),
        )

    def compile(self, content: bytes, **options: Any) -> Compilation:
        figures_only = bool(options.get("figures_only"))

        def compile_file(content: bytes) -> Compilation:
            with self._compiling_worker(figures_only) as worker:
                faults, abandoned = self._faults_within_a_file, options.get("abandoned")
                return ProviderJob(content, self._provider, faults, worker, abandoned).compile()

        info = self.info()
        compilation = cached_compilation(
            compile_file,
            content,
            folder_name="onnxruntime",
            settings=(info.name, info.version, self._provider, self._library_stamp),
            figures_only=figures_only,
        )
        if samples := options.get("samples"):
            return replace(compilation, results=self._results(content, samples, options))
        return compilation

    def _results(
        self, content: bytes, samples: Sequence[Sequence[Array]], options: Mapping[str, Any]
    ) -> list[list[Array]]:
        safe = screened(content).SerializeToString()
        abandoned = options.get("abandoned")
        results: list[list[Array]] = self._worker.call(
            "run_file", safe, samples, abandoned=abandoned
        )
        if not all(isinstance(x, np.ndarray) for outputs in results for x in outputs):
            raise DeviceError(ResultCode.BAD_DATA, "an output of the file is not a tensor")
        return results

    @contextmanager
    def _compiling_worker(self, figures_only: bool) -> Iterator[WorkerProcess]:
        """QNN's binary depends on all that its process has compiled before. So a binary that is
        wanted comes from a new process, and the same file then gives the same bytes."""
        if figures_only or self._provider.name == CPU_PROVIDER:
            yield self._worker
            return
        with self._one_more_worker, closing(_new_worker(self._provider)) as worker:
            yield worker

    def _faults_within_a_file(self, step: Operation[Value]) -> list[Reason]:
        """A type that cannot be exchanged matters only at the edge of a partition."""
        return [fault for fault in self._unreported_faults(step) if fault.code != "dtype"]

    def _written(self, graph: Graph) -> bytes:
        return write(model_of(graph, originals=_as_originals)).content

    def _objection(self, content: bytes, abandoned: Abandoned) -> RuntimeObjection | None:
        answer: str | NodeAssignment
        answer = self._worker.attempt("assignment", content, abandoned=abandoned)
        if isinstance(answer, str):
            return RuntimeObjection(answer)
        if not answer.left:
            return None
        left = [node for node in answer.left if node.op not in CONVERSIONS] or answer.left
        sources = _source_operations(content)
        by_operation: dict[int, str] = {}
        for node in left:
            # A node that ONNX Runtime made, or that serves several operations, blames none.
            if len(positions := sources.get(node.name, [])) == 1:
                by_operation.setdefault(positions[0], node.refusal(self._provider.name))
        return RuntimeObjection(left[0].refusal(self._provider.name), by_operation)

    def _unreported_faults(self, step: Operation[Value]) -> list[Reason]:
        for x in (*step.reads, *step.outputs):
            if not x.is_constant and x.dtype.type.__module__ != "numpy":
                message = f"ONNX Runtime cannot exchange arrays of {x.dtype}"
                return [Reason("dtype", message, quantity="type", found=x.dtype.name)]
        return []


def _new_worker(provider: ProviderSetup) -> WorkerProcess:
    return WorkerProcess("ONNX Runtime", partial(open_provider, provider))


def _as_originals(positions: Iterable[int]) -> Sequence[OriginalNode]:
    """They put each node's operations into the file's op map."""
    return [OriginalNode(position, "", "") for position in positions]


def _source_operations(content: bytes) -> dict[str, list[int]]:
    """By the name of each of the file's nodes, the positions of the operations that it is for."""
    proto = onnx.load_from_string(content)
    originals = read_originals(proto)
    return {node.name: [each.id for each in originals[node.output[0]]] for node in proto.graph.node}
