"""Runs a .jsonl.gz file of Android's NNAPI vectors on the `reference` device, through gRPC."""

import argparse
import gzip
import json
import sys
import zlib
from contextlib import closing

from delegate import Delegate, DelegateError
from delegate.device.client.remote import Connection, RemoteDevice
from delegate.text import printable
from tests.conformance.translation import translate
from tests.conformance.vectors import CaseError, mismatch


def run_case(device, case):
    """Raises unless the device accepts every operation and gives the expected outputs."""
    translation = translate(case)
    model, relaxed = translation.model, case.get("relaxed", False)
    handle = device.prepare(model, **({"allow_fp16": True} if relaxed else {}))
    try:
        results = device.execute(handle, translation.inputs).outputs
    finally:
        device.release(handle)
    for index, result in zip(translation.outputs, results, strict=True):
        operand = case["operands"][index]
        if not operand.get("ignored") and (problem := mismatch(result, operand, relaxed)):
            raise CaseError(f"output {case['outputs'].index(index)} {problem}")


def outcomes(path, address):
    """Each case's name, with the cause of its failure or None."""
    with gzip.open(path) as lines, closing(Connection(address)) as connection:
        device = RemoteDevice(connection)
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            name, cause = f"line {number}", None
            try:
                case = json.loads(line)
                name = case["name"]
                run_case(device, case)
            except (CaseError, DelegateError) as error:
                cause = str(error)
            except Exception as error:  # a case in a form that no rule expects must not end the run
                cause = f"cannot be translated: {type(error).__name__}: {error}"
            yield name, cause


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.conformance.nnapi", description=__doc__)
    parser.add_argument("file")
    path = parser.parse_args(arguments).file
    passed = failed = 0
    with Delegate("reference") as server:
        try:
            for name, cause in outcomes(path, server.address):
                if cause is None:
                    passed += 1
                else:
                    failed += 1
                    print(printable(f"{name}: {cause}"))
        except (OSError, EOFError, zlib.error) as error:
            parser.error(f"cannot read {path}: {error}")
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
