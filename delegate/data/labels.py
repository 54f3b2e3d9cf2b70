"""Reads a file of class names, and lists an output's top classes by them.

The file is UTF-8, up to 16 MiB, with a name on each line. Lines may start with the class's number,
as in `0 tench`, `0: tench` or `0,tench`. A `.json` file holds a list of names, or names by number.

A table may have more columns. Its header says which holds the numbers (`id`, `index`) and which the
names (`name`, `display_name`, `label`, `class`). Without a header, those are the first two.

If the count is off by a background class, or the numbers start at 1, a warning says what was
assumed. Any other mismatch is an error. Scores are dequantized, and no softmax is applied.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from delegate.data.classes import class_scores
from delegate.data.label_table import is_name_heading, lines_of_table
from delegate.data.tables import read_text
from delegate.errors import InputError
from delegate.ir.tensors import Array, Quantization, format_shape
from delegate.text import counted, printable, quoted, table

_TOP = 5
_NUMBERED = re.compile(r"""\{?\s*(["']?)(\d{1,9})\1(?:\s*[:,;=]|[.)]?\s)\s*(\S.*)""")
_QUOTED = re.compile(r"""(["'])(.*)\1[,}]*""")
_BACKGROUND = re.compile(r"(?i)[\W_]*(background|bg|dummy|unlabell?ed|none|)[\W_]*")


@dataclass(frozen=True)
class Labels:
    """A name on each line, with or without its class's number in front; or the same in JSON."""

    path: str
    lines: Sequence[str]

    @classmethod
    def read(cls, path: Path) -> "Labels":
        shown = printable(str(path))
        text = read_text(path)
        try:
            lines = _json_lines(text) if path.suffix.lower() == ".json" else _text_lines(text)
        except InputError as error:
            raise InputError(f"{shown}: {error}") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{shown}: expected names, in a list or by number: {error}") from None
        if not any(stripped := [line.strip() for line in lines]):
            raise InputError(f"{shown}: it holds no labels")
        return cls(shown, stripped)

    def for_outputs(self, outputs: Mapping[str, Array]) -> dict[str, Mapping[int, str]]:
        """The name of each class, for each output that the file fits."""
        found, sizes = {}, []
        for name, array in outputs.items():
            scores = class_scores(array)
            sizes.append(f"{quoted(name)} is {format_shape(array.shape)}")
            if scores is not None and (fit := self.for_classes(scores.shape[1])):
                found[name] = fit
        if not found:
            raise InputError(
                f"{self.path} has {counted(sum(map(bool, self.lines)), 'label')}, but no output"
                f" has a score for each: {', '.join(sizes)}"
            )
        if exact := {name: names for name, (names, guess) in found.items() if not guess}:
            return exact
        for name, (_, guess) in found.items():
            print(f"warning: {self.path}, for {quoted(name)}: {guess}", file=sys.stderr)
        return {name: names for name, (names, _) in found.items()}

    def for_classes(self, classes: int) -> tuple[Mapping[int, str], str | None] | None:
        """The name of each class, and what had to be assumed. None if the file does not fit."""
        filled = [line for line in self.lines if line]
        numbered = _by_number(filled)
        if numbered and min(numbered) <= 1 and classes - 2 <= max(numbered) <= classes:
            last = max(numbered)
            if min(numbered) == 1 and last == classes:
                shifted = {number - 1: name for number, name in numbered.items()}
                return shifted, "its numbers start at 1, so class 0 is taken to be its first label"
            if last == classes - 1:
                return numbered, None
            names = [numbered.get(number, "") for number in range(last + 1)]
        else:
            # A blank line among the names may stand for a class that has none.
            spaced = "\n".join(self.lines).rstrip().split("\n")
            is_spaced = len(spaced) == classes != len(filled)
            names = list(map(_unquoted, spaced if is_spaced else filled))
        counts = f"{counted(len(names), 'label')} for {classes:,} classes"
        if len(names) == classes:
            return dict(enumerate(names)), None
        if len(names) == classes + 1 and is_name_heading(names[0]):
            return dict(enumerate(names[1:])), None
        if len(names) == classes + 1 and _BACKGROUND.fullmatch(names[0]):
            return dict(enumerate(names[1:])), f"{counts}, so {quoted(names[0])} is left out"
        if len(names) == classes - 1 and not _BACKGROUND.fullmatch(names[0]):
            guess = f"{counts}, so class 0 is taken to be a background class that it lacks"
            return dict(enumerate(["background", *names])), guess
        return None


@dataclass(frozen=True)
class TopClass:
    """One of the best classes of one example of a batch."""

    example: int
    number: int
    score: float
    label: str


def top_classes(
    output: Array, quantization: Quantization | None, names: Mapping[int, str]
) -> tuple[TopClass, ...]:
    """For each example in turn, the best class first."""
    scores = class_scores(output)
    assert scores is not None
    real = scores.astype(np.float64)
    if quantization:
        real = (real - quantization.zero_points) * quantization.scales
    found = []
    for example, row in enumerate(real):
        best = np.argsort(-row, kind="stable")[:_TOP].tolist()
        found += [TopClass(example, i, float(row[i]), names.get(i, "")) for i in best]
    return tuple(found)


def top_classes_table(classes: Sequence[TopClass]) -> list[str]:
    rows = [("Example", "Class", "Score", "Label")]
    rows += [(str(c.example), str(c.number), f"{c.score:.4g}", c.label) for c in classes]
    is_one_example = all(each.example == 0 for each in classes)
    return table(row[1:] if is_one_example else row for row in rows)


def _text_lines(text: str) -> list[str]:
    lines = lines_of_table(text)
    return text.splitlines() if lines is None else lines


def _json_lines(text: str) -> list[str]:
    """Keras's files give each number a list, whose last item is the name."""
    given = msgspec.json.decode(text, type=list[str] | dict[int, str | list[str]])
    if isinstance(given, list):
        return given
    lines = []
    for number, entry in given.items():
        parts = [entry] if isinstance(entry, str) else entry
        name = parts[-1] if parts else ""
        lines.append(f"{number} {name}")
    return lines


def _by_number(lines: Sequence[str]) -> dict[int, str]:
    """The names by number. Empty unless each line but a heading or a brace has its own number."""
    matches = [_NUMBERED.fullmatch(line) for line in lines if line not in ("{", "}")]
    has_heading = len(matches) > 2 and not matches[0]
    rows = matches[1:] if has_heading else matches
    numbered = {int(match[2]): _unquoted(match[3]) for match in rows if match}
    return numbered if len(numbered) == len(rows) else {}


def _unquoted(name: str) -> str:
    return match[2] if (match := _QUOTED.fullmatch(name)) else name
