"""`compile`: a model as the folder that a board's firmware is built from."""

from dataclasses import asdict
from typing import Any

from delegate.data.dataset import Scaling, image_reader
from delegate.data.run_inputs import input_paths
from delegate.device.client.checked import malformed
from delegate.device.protocol import Compilation
from delegate.errors import ConfigError, ModelError
from delegate.firmware import checks, manifest
from delegate.firmware.c_sources import CSources
from delegate.firmware.c_text import check_name
from delegate.firmware.edges import check_fixed_shapes, edges_of, has_edges
from delegate.firmware.example import example_source
from delegate.firmware.memory import compiled_within, memory_needs
from delegate.firmware.onnx_folder import onnx_folder
from delegate.firmware.resolver import missing_ops, resolver_header
from delegate.firmware.result import Firmware
from delegate.firmware.self_test import SelfTest, record_self_test
from delegate.formats.tflite.editing import op_name, operators_of, resource_variables
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.schema import IDENTIFIER
from delegate.graph.graph import SramChoice
from delegate.planner.interface import ShapesByName
from delegate.planner.placement import require_full
from delegate.planner.target import Target
from delegate.planner.toolchain.compiling import CompiledModel
from delegate.reports.estimating.estimation import check_sram
from delegate.session.delegate import Delegate, link_of
from delegate.session.loading import ModelLike, parse
from delegate.session.parsed import ParsedModel


def compile(
    model: ModelLike,
    device: Delegate,
    *,
    name: str = "net",
    inputs: Any = None,
    sram: int | None = None,
    mean: Scaling = None,
    std: Scaling = None,
    seed: int = 0,
    input_shapes: ShapesByName | None = None,
    example_inputs: Any = None,
) -> Firmware:
    """Compiles a model with the device's own toolchain. `save` writes the result as a folder.

    A file in the toolchain's format is compiled as it is, and any other model as `export` writes
    it. For a chip that takes ONNX, the folder has only the compiled file and the manifest.

    Args:
        model: What `load` takes or returns.
        device: One with a compiler. Its limits on partitions are ignored, and `exclude` is refused.
        name: What the files, functions and macros start with.
        inputs: For the self-test, as for `run`. They end up in the firmware. By default, noise.
        sram: The bytes of SRAM that the firmware may take for the model, with the whole arena.
            It replaces the options that `fit` has recorded in the file.
        mean: With `std`, an image's pixels become (pixel - mean) / std.
        std: One value, or one for each channel.
        seed: For the noise.
        input_shapes: Fixes these inputs' shapes.
        example_inputs: For a `torch.nn.Module`, which is exported on them.
    """
    check_name(name)
    check_sram(sram)
    images = image_reader(mean, std)
    target = link_of(device).target
    checks.check_target(target)
    parsed = parse(model, example_inputs=example_inputs, input_shapes=input_shapes)
    parsed.check_not_compiled()
    if target.info.file_format == "onnx":
        _check_no_board_options(target, inputs=inputs, sram=sram, mean=mean, std=std)
        return _for_onnx(name, parsed, target)
    with _without_limits(target) as whole_device:
        source = parsed.chosen_entry_point().planning(link_of(whole_device).target)
        check_fixed_shapes(source)
        compiled = checks.deployable_model(source)
        if target.options.require_full:
            require_full(compiled.schedules.values())
        compilation = compiled_within(compiled, sram)
        folder = _Contents(name, parsed, compiled, compilation)
        if sram is None and source.model.compile_options != SramChoice():
            folder.notes.append(
                "It is compiled for the SRAM that it was fitted to; --sram gives another."
            )
        if source.model.pixel_scaling and (mean is not None or std is not None):
            folder.notes.append("--mean and --std are for the self-test. The header has the fit's.")
        if compilation.arena_bytes and (why := checks.why_no_self_test(compiled.file)):
            folder.notes.append(why)
        elif compilation.arena_bytes:
            folder.self_test = record_self_test(
                compiled, whole_device, folder.inputs, inputs, images, seed
            )
    if inputs is not None and folder.self_test is None:
        raise ConfigError("an input is for the self-test, and this firmware can have none")
    failures = _failures(compilation, sram)
    return Firmware(
        arena_bytes=compilation.arena_bytes or None,
        passed=not failures,
        files=manifest.with_manifest(folder.files(), folder.facts() | {"failures": failures}),
        _sources=(parsed.path, *input_paths(inputs)),
    )


def _check_no_board_options(target: Target, **options: object) -> None:
    for option, value in options.items():
        if value is not None:
            lacking = "figure for SRAM" if option == "sram" else "self-test"
            raise ConfigError(f"{option}: a file for {target.info.name} has no {lacking}")


def _for_onnx(name: str, parsed: ParsedModel, target: Target) -> Firmware:
    with _without_limits(target) as whole_device:
        source = parsed.chosen_entry_point().planning(link_of(whole_device).target)
        files = onnx_folder(name, parsed, source, is_full=target.options.require_full)
    sources = (parsed.path, *parsed.model.data_files)
    return Firmware(arena_bytes=None, passed=True, files=files, _sources=sources)


def _without_limits(target: Target) -> Delegate:
    """The same device, with no option that would move a node to the CPU, and no fallback."""
    options = target.options
    return Delegate(
        target.device,
        on_error="raise",
        hybrid=options.hybrid,
        allow_fp16=options.allow_fp16,
        preference=options.preference,
        priority=options.priority,
    )


def _failures(compilation: Compilation, sram: int | None) -> list[str]:
    need = memory_needs(compilation).sram_bytes
    if sram is None or need <= sram:
        return []
    return [f"it needs at least {need:,} bytes of SRAM, and the limit is {sram:,}"]


class _Contents:
    """The folder's files, and the facts for its manifest."""

    def __init__(
        self, name: str, parsed: ParsedModel, compiled: CompiledModel, compilation: Compilation
    ) -> None:
        if not compilation.content:
            raise malformed("compile gave no file")
        self._name, self._parsed = name, parsed
        self._compiled, self._compilation = compiled, compilation
        self.inputs, self.outputs = edges_of(compiled.file, name)
        self.self_test: SelfTest | None = None
        self._ops: list[str] = []
        self._variable_count = 0
        if compilation.arena_bytes:
            self._read_compiled_file()
        self.notes = [*checks.placement_notes(compiled), *checks.op_notes(self._ops)]

    def files(self) -> dict[str, bytes]:
        name, compilation = self._name, self._compilation
        suffix = "tflite" if compilation.content[4:8] == IDENTIFIER else "bin"
        files = {f"{name}.{suffix}": compilation.content}
        if compilation.arena_bytes:
            sources = self._c_sources()
            example = example_source(name, self._variable_count, "ethos-u" in self._ops)
            files[f"{name}.c"] = sources.source()
            files[f"{name}.h"] = sources.header().encode()
            files[f"{name}_resolver.h"] = resolver_header(name, self._ops).encode()
            files[f"{name}_example.cc"] = example.encode()
        return files | manifest.config_file(compilation)

    def facts(self) -> dict[str, Any]:
        compiled, compilation = self._compiled, self._compilation
        return {
            **manifest.origin_facts(self._name, self._parsed, compiled, compilation),
            "arena_bytes": compilation.arena_bytes or None,
            "memory": asdict(memory_needs(compilation)),
            **manifest.timing_facts(compiled, compilation),
            "inputs": [edge.to_dict() for edge in self.inputs],
            "outputs": [edge.to_dict() for edge in self.outputs],
            "pixel_scaling": manifest.pixel_scaling(self._parsed),
            "ops": self._ops,
            "missing_ops": missing_ops(self._ops),
            "self_test": self.self_test.to_dict() if self.self_test else None,
            "op_map": manifest.op_map(compiled, compilation),
            "notes": self.notes,
        }

    def _read_compiled_file(self) -> None:
        try:
            model = unpack(self._compilation.content)
            self._ops = sorted({op_name(model, operator) for operator in operators_of(model)})
            self._variable_count = len(resource_variables(model))
            is_same = has_edges(model.subgraphs[0], self.inputs, self.outputs)
        except (ModelError, LookupError, TypeError, ValueError):
            raise malformed("compile gave an arena, but no sound TFLite file") from None
        if not is_same:
            raise malformed("the compiled file has other inputs or outputs than the model")

    def _c_sources(self) -> CSources:
        compilation = self._compilation
        return CSources(
            name=self._name,
            device=self._compiled.target.info.name,
            content=compilation.content,
            arena_bytes=compilation.arena_bytes,
            cache_bytes=compilation.sram_bytes if compilation.sram_is_cache else None,
            inputs=self.inputs,
            outputs=self.outputs,
            pixel_scaling=self._parsed.model.pixel_scaling,
            self_test=self.self_test,
        )
