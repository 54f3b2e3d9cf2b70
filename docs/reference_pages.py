"""Says what goes on each reference page. The text itself is in the docstrings that are named."""

from typing import NamedTuple


class Page(NamedTuple):
    title: str
    introduction: str
    sections: dict[str, str]
    """For each heading, the module whose docstring goes under it, or `module:name` for one class
    or function."""


PUBLIC_MODULES = (
    "delegate",
    "delegate.reports",
    "delegate.testing",
    "delegate.litert",
    "delegate.extend",
    "accelerator_server",
)

PAGES = {
    "apps.md": Page(
        "Apps",
        "[Run a model in an app](../usage.md) has examples.",
        {
            "Errors": "delegate.errors",
            "Limits": "delegate.session",
            "Output files": "delegate.files",
            "The log": "delegate.log",
            "Spans": "delegate.telemetry",
            "Fused loops": "delegate.kernels.fused",
            "The cache": "delegate.planner.cache",
            "Prepared partitions": "delegate.session.prepared_cache",
        },
    ),
    "formats.md": Page(
        "Formats",
        "[Model formats](../formats.md) says what is supported.",
        {
            "ONNX": "delegate.formats.onnx",
            "Writing ONNX": "delegate.formats.onnx.writing",
            "NNEF": "delegate.formats.nnef",
            "PyTorch": "delegate.formats.pytorch",
            "The op map": "delegate.formats.tflite.op_map",
            "Pixel scaling": "delegate.formats.tflite.pixel_scaling",
            "The layout record": "delegate.formats.tflite.channels_last",
            "Compile options": "delegate.formats.tflite.compile_options",
        },
    ),
    "planning.md": Page(
        "Planning",
        "When a device refuses a node, a *lowering* rewrites it and the delegate asks again.",
        {
            "Lowerings": "delegate.rules.lowerings",
            "Lookup tables": "delegate.rules.lowerings.tables",
            "Softmax": "delegate.rules.lowerings.softmax",
            "Ranks": "delegate.rules.lowerings.ranks",
            "Signedness": "delegate.rules.lowerings.signedness",
            "Packed weights": "delegate.rules.lowerings.packed",
            "Whole ops": "delegate.rules.fusion.patterns",
            "Layout": "delegate.rules.layout.propagation",
            "Fusion": "delegate.rules.fusion.qdq_groups",
            "Departures from LiteRT": "delegate.kernels",
            "Integers in floats": "delegate.kernels.working",
            "The Ethos-U": "delegate.kernels.ethos_u",
            "The plan": "delegate.planner.plan",
            "Recovery": "delegate.session.recovery",
        },
    ),
    "profiles.md": Page(
        "Profiles",
        "[Describe a chip](../devices.md) has an example.",
        {
            "Keys": "accelerator_server.profiles.profile",
            "Rules": "accelerator_server.profiles.rules",
            "Quantities": "accelerator_server.profiles.quantities",
            "The vela table": "accelerator_server.backends.vela.settings:VelaSettings",
            "Vela's cache": "accelerator_server.backends.compile_cache",
            "Rough cycles": "accelerator_server.cost.rough",
            "The cost table": "accelerator_server.cost.figures:CostFigures",
        },
    ),
    "reports.md": Page(
        "Reports",
        "What the commands read, and how they judge.",
        {
            "Images": "delegate.data.images",
            "Labels": "delegate.data.labels",
            "Truth tables": "delegate.data.truth_table",
            "Class folders": "delegate.data.class_folders",
            "The parts of an output": "delegate.data.noise",
            "Blockers": "delegate.reports.explaining.blockers",
            "The plan file": "delegate.reports.checking.planfile",
            "Matching nodes": "delegate.reports.checking.matching:match",
            "Errors": "delegate.reports.comparing.differences",
            "Tolerances": "delegate.reports.comparing.tolerances",
            "Sweeps and limits": "delegate.reports.comparing.comparison",
            "The page's layout": "delegate.reports.html.layout",
        },
    ),
    "fitting.md": Page(
        "Fitting",
        "How [`fit`](../fit.md) chooses.",
        {
            "The aim": "delegate.fitting.aims",
            "Refinements": "delegate.fitting.tuning",
            "Equalization": "delegate.rules.quantization.equalization",
            "Rounding": "delegate.rules.quantization.rounding",
            "Where the error comes from": "delegate.fitting.sensitivity",
            "Which nodes are raised": "delegate.fitting.frontier",
            "A board's budgets": "delegate.fitting.board",
            "The search within them": "delegate.fitting.board_search",
            "Levels": "delegate.fitting.levels",
            "On the device": "delegate.fitting.confirmation",
            "Residuals": "delegate.rules.quantization.residuals",
            "Norms": "delegate.rules.quantization.roots",
            "Uneven outputs": "delegate.rules.quantization.uneven_outputs",
        },
    ),
    "firmware.md": Page(
        "Firmware",
        "What [`compile`](../firmware.md) writes.",
        {
            "The header": "delegate.firmware.c_sources",
            "The self-test": "delegate.firmware.self_test",
            "The resolver": "delegate.firmware.resolver",
            "The example": "delegate.firmware.example",
            "The manifest": "delegate.firmware.manifest",
            "The folder": "delegate.firmware.folder",
            "For ONNX": "delegate.firmware.onnx_folder",
            "An Ethos-U's arena": "accelerator_server.backends.vela.arena",
        },
    ),
    "extensions.md": Page(
        "Extensions",
        "[Extend](../extending.md) walks through an example.",
        {"Ops and the builder": "delegate.extend"},
    ),
    "server.md": Page(
        "Server",
        "[Serve a device](../server.md) shows how to start one.",
        {
            "Limits": "accelerator_server.rpc.limits",
            "The token": "accelerator_server.rpc.auth",
            "The queue": "accelerator_server.rpc.capacity",
            "Streams": "accelerator_server.rpc.stream_handler",
            "Logs": "accelerator_server.rpc.logs",
            "Metrics": "accelerator_server.rpc.metrics",
            "Workers": "accelerator_server.pool",
            "LiteRT": "accelerator_server.backends.litert.device",
            "TFLite Micro": "accelerator_server.backends.tflite_micro.device",
            "ONNX Runtime": "accelerator_server.backends.onnxruntime.device",
            "Hexagon": "accelerator_server.backends.onnxruntime.hexagon",
            "Hexagon's faults": "accelerator_server.backends.onnxruntime.hexagon_faults",
            "Faults": "accelerator_server.faults.data",
            "The fixture": "accelerator_server.testing.fixture",
            "Conformance": "delegate.testing.contract.suite",
        },
    ),
}
