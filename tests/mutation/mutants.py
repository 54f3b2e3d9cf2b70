"""Seeded damage to TFLite tables, protobuf messages, text and bytes."""

import math
import re

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from google.protobuf.descriptor import FieldDescriptor as Field

from tests.support.protobufs import is_repeated

INTEGERS = (0, 0, 1, 1, 2, 3, 4, 5, 7, 9, 17, 127, 255, -1, -1, -2, -5, 2**16, 2**31 - 1, -(2**31))
WIDE = (2**32 - 1, 2**40, 2**63 - 1, -(2**63), 2**64 - 1)
REALS = (0.0, -1.0, 1e-45, 1e-30, 0.5, 1.0, 3.0, 1e30, 3e38, math.inf, -math.inf, math.nan)
WORDS = ("", "n", "NONE", "RELU", "SAME", "VALID", "é\x1b")


def integer(rng, old=0):
    return rng.choice((*INTEGERS, old + 1, old - 1, old * 2, -old, rng.randrange(20)))


def damaged_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3) if content else 0):
        content[rng.randrange(len(content))] = rng.choice((0, 1, 2, 3, 9, 127, 128, 255))
    return bytes(content[: rng.randrange(len(content) + 1)] if rng.random() < 0.05 else content)


def damaged_text(rng, text):
    """Replaces a token by a number or by another of the text's, or drops it."""
    tokens = re.findall(r"-?[\d.]+|\w+|\s+|.", text)
    numbers = [i for i, token in enumerate(tokens) if token[-1].isdigit() and len(token) < 3]
    if rng.random() < 0.7:
        tokens[rng.choice(numbers)] = rng.choice((str(integer(rng)), f"{integer(rng)}, 1"))
    else:
        tokens[rng.randrange(len(tokens))] = rng.choice(("", *tokens))
    return "".join(tokens)


def damage_list(rng, items, new):
    """`new` gives a value to go in place of the one that it is given."""
    place = rng.randrange(len(items)) if items else 0
    match rng.randrange(8) if items else 0:
        case 0:
            items.insert(place, new(items[place] if items else 1))
        case 1:
            del items[place]
        case 2:
            del items[place:]
        case 3:
            items.reverse()
        case _:
            items[place] = new(items[place])


def damage_tflite(rng, model):
    """Changes one thing in an unpacked model."""
    graph = rng.choice(model.subgraphs)
    if not graph.operators:
        return
    operator, tensor = rng.choice(graph.operators), rng.choice(graph.tensors)
    buffer = model.buffers[tensor.buffer % len(model.buffers)]

    def edit(table, key, new):
        items = [] if getattr(table, key) is None else np.array(getattr(table, key)).tolist()
        damage_list(rng, items, new)
        setattr(table, key, items)

    match rng.randrange(12):
        case 0 | 1:
            table, key = rng.choice((operator, operator, graph)), rng.choice(("inputs", "outputs"))
            edit(table, key, lambda _: rng.randint(-2, len(graph.tensors)))
        case 2 | 3 | 4:
            edit(tensor, "shape", lambda old: _int32(integer(rng, old)))
            tensor.shapeSignature = None
            if buffer.data is not None and len(buffer.data):  # or its size would give it away
                size = math.prod(tensor.shape) * _ITEM_SIZES.get(tensor.type, 4)
                buffer.data = np.resize(buffer.data, size if 0 <= size < 2**20 else 1)
        case 5:
            old, new = tensor.type, rng.randrange(20)
            for other in rng.choice(([tensor], graph.tensors)):
                other.type = new if other.type == old else other.type
        case 6:
            given = tensor.quantization or schema.QuantizationParametersT(scale=[1.0])
            tensor.quantization = None if rng.random() < 0.15 else given
            given.quantizedDimension = rng.choice((given.quantizedDimension, 0, 1, 3, -1))
            if rng.random() < 0.6:
                edit(given, "scale", lambda _: rng.choice(REALS))
            else:
                edit(given, "zeroPoint", lambda old: integer(rng, old))
        case 7 if buffer.data is not None and len(buffer.data) >= 4:
            data, place = np.array(buffer.data, np.uint8), rng.randrange(len(buffer.data) // 4) * 4
            value = np.float32(rng.choice(REALS)) if tensor.type == 0 else np.int32(integer(rng))
            data[place : place + 4] = list(value.tobytes())
            buffer.data = data
        case 8:
            code = model.operatorCodes[operator.opcodeIndex]
            code.builtinCode = rng.randrange(165)
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        case 9:
            tensor.shapeSignature = [rng.choice((-1, int(e))) for e in _items(tensor.shape)]
            tensor.isVariable = rng.random() < 0.2
        case _ if operator.builtinOptions and vars(operator.builtinOptions):
            options = operator.builtinOptions
            key, old = rng.choice(sorted(vars(options).items()))
            if isinstance(old, bool | float):
                setattr(options, key, not old if isinstance(old, bool) else rng.choice(REALS))
            elif isinstance(old, int):
                setattr(options, key, _int32(integer(rng, old)))
            elif not isinstance(old, bytes | str):
                edit(options, key, lambda old: _int32(integer(rng, old)))
        case _:
            operator.builtinOptionsType, operator.builtinOptions = 0, None
            tensor.buffer = rng.randrange(len(model.buffers) + 1)


_ITEM_SIZES = {1: 2, 3: 1, 4: 8, 6: 1, 7: 2, 8: 8, 9: 1, 10: 8}


def _items(vector):
    return [] if vector is None else vector


def _int32(value):
    return min(max(value, -(2**31)), 2**31 - 1)


def damage_message(rng, message, words=WORDS):
    """Changes one field, at any depth, of a protobuf message. Most often it is one that is set."""
    places = list(_places(message))
    if not places or rng.random() < 0.1:
        parent = rng.choice(places)[0] if places else message
        places = [(parent, field) for field in parent.DESCRIPTOR.fields]
    parent, field = rng.choice(places)
    value = getattr(parent, field.name)
    try:
        if field.message_type is None and is_repeated(field):
            items = list(value)
            damage_list(rng, items, lambda old: _scalar(rng, field, old, words))
            value[:] = items
        elif field.message_type is None:
            setattr(parent, field.name, _scalar(rng, field, value, words))
        elif not is_repeated(field) or not value:
            parent.ClearField(field.name)
        elif field.message_type.GetOptions().map_entry:
            del value[rng.choice(sorted(value))]
        elif rng.random() < 0.5:
            value.append(rng.choice(value))
        else:
            del value[rng.randrange(len(value))]
    except (TypeError, ValueError):  # the field cannot hold that
        damage_message(rng, message, words)


def _places(message):
    for field, value in message.ListFields():
        if field.name != "name":
            yield message, field
        if field.message_type is None:
            continue
        if field.message_type.GetOptions().map_entry:
            value = [value[key] for key in sorted(value)]
        for child in value if is_repeated(field) else [value]:
            yield from _places(child)


def _scalar(rng, field, old, words):
    match field.type:
        case Field.TYPE_BOOL:
            return not old
        case Field.TYPE_DOUBLE:
            return rng.choice((*REALS, 1e300, 1e-300))
        case Field.TYPE_FLOAT:
            return rng.choice(REALS)
        case Field.TYPE_STRING:
            return rng.choice(words)
        case Field.TYPE_BYTES:
            return damaged_bytes(rng, old)
        case Field.TYPE_ENUM:
            return rng.randrange(16)
    return rng.choice(WIDE) if rng.random() < 0.1 else integer(rng, old)
