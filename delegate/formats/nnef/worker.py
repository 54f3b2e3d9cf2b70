"""A script that runs Khronos's parser, from a request on stdin to an answer on stdout, in JSON.

It imports nothing of this package, so as to start quickly.
"""

import json
import math
import sys
import time
from contextlib import suppress
from typing import Any

import nnef


def _plain(value: Any) -> Any:
    """An identifier is a subclass of str, which JSON would not tell from a string."""
    if isinstance(value, nnef.Identifier):
        return {"tensor": str(value)}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _parse(request: dict[str, Any]) -> dict[str, Any]:
    graph = nnef.parse_string(request["graph"], request["quant"], lowered=request["lowered"])
    if len(graph.operations) > request["most_operations"]:
        raise ValueError(f"it is above the limit of {request['most_operations']:,} operations")
    return {
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "types": {name: tensor.dtype for name, tensor in graph.tensors.items()},
        "quantizers": {n: t.quantization for n, t in graph.tensors.items() if t.quantization},
        "calls": [
            [
                call.name,
                _plain(list(call.inputs.values())),
                dict(call.attribs),
                _plain(list(call.outputs.values())),
            ]
            for call in graph.operations
        ],
    }


def _limit(request: dict[str, Any]) -> None:
    if sys.platform == "win32":  # it has no `resource`
        return
    import resource

    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, math.ceil(time.process_time()) + request["seconds"]),
        (resource.RLIMIT_DATA, request["bytes"]),
    ):
        with suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


def main() -> None:
    request = json.load(sys.stdin)
    _limit(request)
    try:
        answer = _parse(request)
    except Exception as error:  # the parser raises the base class too
        answer = {"error": str(error) or type(error).__name__}
    sys.stdout.write(json.dumps(answer, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main()
