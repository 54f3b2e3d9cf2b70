"""The process that holds ONNX Runtime's sessions, so that a crash in native code ends only this."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from accelerator_server.backends.worker_process import confine_native_code
from delegate.errors import DeviceError, ResultCode
from delegate.ir.tensors import Array
from delegate.text import listed

CPU_PROVIDER = "CPUExecutionProvider"
QNN_PROVIDER = "QNNExecutionProvider"

CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Transpose")
"""A provider may leave these only because it leaves a neighbour."""

_CPU_CONFIG = {
    "session.x64quantprecision": "1",  # or int8 products saturate on x86 without VNNI
    "session.qdq_matmulnbits_accuracy_level": "1",  # or float activations are rounded to int8
}
_CONTEXT_CONFIG = {"ep.context_enable": "1", "ep.context_embed_mode": "1"}
_FATAL_ONLY = 4
_STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")


@dataclass(frozen=True)
class ProviderSetup:
    name: str = CPU_PROVIDER
    library: str | None = None
    """The path of a plug-in provider. Without one, the provider is built into ONNX Runtime."""
    options: tuple[tuple[str, str], ...] = ()

    def portable_options(self) -> tuple[str, ...]:
        """As KEY=VALUE, what another machine needs for the same session. Paths are left out."""
        options = dict(self.options)
        if self.name == CPU_PROVIDER:
            options |= _CPU_CONFIG
        if self.name == QNN_PROVIDER and "QnnHtp" in options.get("backend_path", ""):
            del options["backend_path"]
            options = {"backend_type": "htp", **options}
        return tuple(f"{key}={value}" for key, value in options.items() if not Path(value).anchor)


class UnassignedNode(NamedTuple):
    """A node that the provider left to ONNX Runtime's CPU provider."""

    name: str
    op: str
    reason: str
    """The provider's own, if it gives one."""

    def refusal(self, provider: str) -> str:
        refusal = f"{provider} does not take its {self.op}"
        reason = " ".join(self.reason.split())
        return f"{refusal}: {reason}" if reason else refusal


class NodeAssignment(NamedTuple):
    """The nodes are those of the graph as ONNX Runtime has optimized it."""

    left: Sequence[UnassignedNode] = ()
    taken: Sequence[str] = ()
    """By name. It is empty for the CPU provider, which leaves none."""
    context: bytes = b""
    """The file with the provider's binary in EPContext nodes, if it was asked for and has one."""


class _ProviderSessions:
    def __init__(self, provider: ProviderSetup) -> None:
        with Path(os.devnull).open("wb") as nowhere:  # compilers print their progress
            confine_native_code(nowhere)

        import onnxruntime

        onnxruntime.disable_telemetry_events()
        self._runtime, self._provider = onnxruntime, provider
        self._loaded: dict[object, Any] = {}
        can_tell = hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info")
        if provider.name != CPU_PROVIDER and not can_tell:
            raise RuntimeError("it tells a provider's nodes only from version 1.24; upgrade it")
        if provider.library:
            with _explained("load the library"):
                library = str(Path(provider.library).absolute())
                onnxruntime.register_execution_provider_library(provider.name, library)
            available = [device.ep_name for device in onnxruntime.get_ep_devices()]
        else:
            available = onnxruntime.get_available_providers()
        if provider.name not in available:
            known = listed(dict.fromkeys(available), "and")
            raise RuntimeError(f"it has no such provider, only {known}")

    def ready(self) -> None:
        """Answers once ONNX Runtime and the provider's library are loaded."""

    def assignment(self, content: bytes, with_context: bool = False) -> NodeAssignment:
        """Has the provider compile what it takes of the file."""
        if self._provider.name == CPU_PROVIDER:
            self._session(content, {})
            return NodeAssignment()
        with tempfile.TemporaryDirectory(prefix="onnxruntime-") as folder:
            context_file = Path(folder, "context.onnx")
            config = {"session.record_ep_graph_assignment_info": "1"}
            if with_context:
                config |= _CONTEXT_CONFIG | {"ep.context_file_path": str(context_file)}
            session = self._session(content, config, self._trace_options(folder))
            reasons = _traced_reasons(Path(folder))
            context = context_file.read_bytes() if context_file.exists() else b""
        left, taken = [], []
        for subgraph in session.get_provider_graph_assignment_info():
            for node in subgraph.get_nodes():
                if subgraph.ep_name == CPU_PROVIDER:
                    left.append(UnassignedNode(node.name, node.op_type, reasons.get(node.name, "")))
                else:
                    taken.append(node.name)
        return NodeAssignment(left, taken, context)

    def load(self, key: object, content: bytes) -> None:
        is_cpu = self._provider.name == CPU_PROVIDER
        config = {} if is_cpu else {"session.disable_cpu_ep_fallback": "1"}
        self._loaded[key] = self._session(content, config)

    def run(self, key: object, inputs: Sequence[Array]) -> list[Array]:
        return _run(self._loaded[key], inputs)

    def run_file(self, content: bytes, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
        """With the CPU for any node that the provider leaves."""
        session = self._session(content, {})
        return [_run(session, inputs) for inputs in samples]

    def drop(self, key: object) -> None:
        self._loaded.pop(key, None)

    def _trace_options(self, folder: str) -> dict[str, str]:
        """ONNX Runtime has no common way to ask a provider for its reasons."""
        if self._provider.name != QNN_PROVIDER:
            return {}
        return {"enable_framework_op_trace": "1", "framework_op_trace_dir": folder}

    def _session(
        self,
        content: bytes,
        config: Mapping[str, str],
        more_options: Mapping[str, str] | None = None,
    ) -> Any:
        provider = self._provider
        provider_options = {**dict(provider.options), **(more_options or {})}
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _FATAL_ONLY
        if provider.name == CPU_PROVIDER:
            config = {**_CPU_CONFIG, **config}
        # Certain bytes in a name would otherwise have it read as ONNX Runtime's own format.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        with _explained("load it"):
            if provider.library:
                devices = [d for d in self._runtime.get_ep_devices() if d.ep_name == provider.name]
                options.add_provider_for_devices(devices, provider_options)
            built_in = None if provider.library else [(provider.name, provider_options)]
            return self._runtime.InferenceSession(
                content,
                options,
                built_in,
                enable_fallback=False,  # or a session that fails is made again on the CPU provider
                read_config_from_model=False,
            )


def _run(session: Any, inputs: Sequence[Array]) -> list[Array]:
    names = [info.name for info in session.get_inputs()]
    with _explained("run it"):
        results = session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))
    return list(results)


def _traced_reasons(folder: Path) -> dict[str, str]:
    """By node name."""
    return {
        node["node_name"]: node["reason"]
        for trace in folder.glob("*.json")
        for node in json.loads(trace.read_bytes()).get("unsupported_nodes", ())
    }


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors have no base class of their own
        problem = " ".join(_STATUS_PREFIX.sub("", str(error)).split())
        message = f"ONNX Runtime cannot {action}: {problem}"
        raise DeviceError(ResultCode.OP_FAILED, message) from None


def open_provider(provider: ProviderSetup, abandoned: object) -> _ProviderSessions:
    """A provider's compiler cannot be interrupted."""
    return _ProviderSessions(provider)
