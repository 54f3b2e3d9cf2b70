"""How the commands print. Data goes to stdout, and messages to stderr."""

import json
import sys
from typing import Any, Protocol


class Printable(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def print_result(result: Printable, as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))


def print_message(message: str) -> None:
    print(message, file=sys.stderr)


def announce_random_input(seed: int) -> None:
    print_message(f"No --input given: using random input with seed {seed}.")
