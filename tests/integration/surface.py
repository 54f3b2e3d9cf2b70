"""Lists what is public, a line for each thing. Run as a module, it prints the listing."""

import dataclasses
import enum
import importlib
import inspect
import re

from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from typer.main import get_command

from accelerator_server import command as server
from delegate.cli import commands
from delegate.device.wire.generated import accelerator_pb2
from tests.support.protobufs import is_repeated

MODULES = (
    "delegate",
    "delegate.reports",
    "delegate.testing",
    "delegate.litert",
    "delegate.extend",
    "accelerator_server",
)

INTERNAL = {
    "AcceleratorModel": ("at_shapes",),
    "ComparedNode": ("depth",),
    "Difference": ("is_comparable", "is_zero"),
    "Operand": ("expected_shape", "expected_size"),
    "Operation": ("operands", "reads"),
    "Plan": ("cautions", "details"),
    "TensorType": ("validate", "with_shape"),
}
"""Members that the package's own modules share, and that are not promised to anyone else."""


def listing():
    lines = []
    for name in MODULES:
        module = importlib.import_module(name)
        for export in module.__all__:
            lines += _export(f"{name}.{export}", getattr(module, export))
    return [*lines, *_flags(), *_protocol()]


def flags_by_command():
    return {
        words: [flag for parameter in parser.params for flag in parameter.opts]
        for words, parser in _parsers().items()
    }


def _parsers():
    """The parser of each command, by the words that start it."""
    top = get_command(commands.build_app())
    parsers = {f"delegate {name}": command for name, command in sorted(top.commands.items())}
    return {"delegate": top, **parsers, "accelerator-server": get_command(server.app)}


def _export(name, value):
    if inspect.isfunction(value):
        return [name + _signature(value)]
    if not inspect.isclass(value):
        return [name]
    if issubclass(value, enum.Enum):
        return [f"{name}.{member.name} = {member.value!r}" for member in value]
    is_made_by_users = inspect.isfunction(value.__init__) and not _is_result(value)
    lines = [name + _signature(value.__init__) if is_made_by_users else name]
    if issubclass(value, BaseException):
        lines.append(f"{name} is a {value.__base__.__name__}")
    members = {}
    for cls in reversed(value.__mro__):
        if cls.__module__.startswith(MODULES):
            assigned = re.findall(
                r"self\.(\w+)(?=[\w., ]*(?::[^=\n]+)? = )", inspect.getsource(cls)
            )
            members |= dict.fromkeys([*inspect.get_annotations(cls), *assigned]) | vars(cls)
    for member, held in sorted(members.items()):
        is_internal = member.startswith("_") or member in INTERNAL.get(value.__name__, ())
        if member == "__enter__" or not is_internal:
            function = getattr(held, "__func__", held)
            lines.append(f"{name}.{member}{_signature(function) if callable(function) else ''}")
    return lines


def _is_result(cls):
    """Results are only read, so their attributes are public and their constructors are not."""
    if cls.__name__ == "SideBySide":
        return False
    is_record = dataclasses.is_dataclass(cls) and not cls.__module__.startswith(
        ("delegate.ir", "delegate.device")
    )
    return is_record or cls.__name__ in ("Server", "Device")


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def _flags():
    for words, parser in _parsers().items():
        context = parser.make_context(words, [], resilient_parsing=True)
        for parameter in parser.params:
            if getattr(parameter, "hidden", False):
                continue
            is_option = parameter.param_type_name == "option"
            parts = [words, *(parameter.opts if is_option else [parameter.metavar])]
            if is_option and not parameter.is_flag:
                choices = re.search(r"[a-z]\w*(\|\w+)+", parameter.get_help_record(context)[0])
                parts.append(choices[0] if choices else "VALUE")
            parts += ["(repeats)"] * parameter.multiple
            if parameter.default is not None and parameter.default is not False:
                parts.append(f"(default {parameter.default})")
            yield " ".join(parts)


def _protocol():
    file = accelerator_pb2.DESCRIPTOR
    for service in file.services_by_name.values():
        for method in service.methods:
            given = "stream " * method.client_streaming + method.input_type.name
            returned = "stream " * method.server_streaming + method.output_type.name
            yield f"rpc {method.full_name}({given}) returns ({returned})"
    yield from _definitions(file.message_types_by_name.values(), file.enum_types_by_name.values())


def _definitions(messages, enums):
    for choices in enums:
        yield from (f"enum {choices.name}.{each.name} = {each.number}" for each in choices.values)
    for message in messages:
        for field in message.fields:
            named = field.message_type or field.enum_type
            kind = named.name if named else FieldDescriptorProto.Type.Name(field.type)[5:].lower()
            kind = "repeated " * is_repeated(field) + kind
            name = field.full_name.removeprefix(f"{message.file.package}.")
            yield f"field {name} = {field.number} ({kind})"
        yield from _definitions(message.nested_types, message.enum_types)


if __name__ == "__main__":
    print(*listing(), sep="\n")
