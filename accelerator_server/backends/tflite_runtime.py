"""The base of the devices whose runtime takes TFLite files."""

from accelerator_server.backends.runtime_device import RuntimeDevice
from delegate.formats.tflite.support import obstacle
from delegate.formats.tflite.writer import write
from delegate.graph.graph import Graph
from delegate.graph.linking import model_of
from delegate.rules.legalize import Legalizer


class TfliteRuntimeDevice(RuntimeDevice):
    _legalizer = Legalizer(obstacle)
    _format = "tflite"

    def _written(self, graph: Graph) -> bytes:
        return b"".join(write(model_of(graph)))
