"""An output file is written whole or not at all, and never over something that is not an output.

One that is replaced keeps its permissions. A name that promises another format, such as
`export -o model.cc`, is refused. What may be replaced goes by its content, whatever its name:

- `export` and `fit`: any file of that format.
- `--html`, `--trace`, `run -o`, `probe` and `shrink`: only an earlier output of the same kind.
- `check --update`: a plan file, even after a failed merge, or what `explain --json` printed.
"""

import mmap
import os
import re
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from delegate.errors import ConfigError
from delegate.text import printable

PathName = str | os.PathLike[str]

_FORMAT_SUFFIXES = re.compile(
    r"""\.(
        tflite|lite|onnx|ort|nnef|pb|pbtxt|h5|hdf5|keras|pt|pt2|pte|pth|ckpt|safetensors|gguf|pkl
        |mlmodel|mlpackage|engine|trt|dlc|rknn|hef|tosa|mlir|task|litertlm
        |c|cc|cpp|cxx|h|hh|hpp|inc|ino|s|hex|elf|o|a|so|dll|py|ipynb|js|rs|java
        |npy|npz|mat|csv|tsv|xlsx|parquet|json|toml|yaml|yml|xml|txt|md|html|htm|pdf
        |png|jpg|jpeg|bmp|svg|wav|zip|tar|gz|tgz|bz2|xz|zst
    )""",
    re.VERBOSE,
)
"""Those that promise a format. Any other, such as `.bin` or `.v2`, may name any kind of output."""


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that we write."""

    noun: str
    suffixes: tuple[str, ...]
    """The usual one first."""
    recognises: Callable[[Path], bool]
    """Whether a file that is not empty is an earlier output of this kind, by its content."""
    sign: Callable[[Path], None] | None = None
    """Marks a finished draft, if its content would not tell it from a user's own file."""

    def check(self, path: PathName, inputs: Iterable[object] = ()) -> None:
        """Raises ConfigError if writing to `path` would destroy a file, or misname the output.

        `inputs` has the paths that the caller knows of. Others, such as a model's external data
        or a profile's parent, are safe because they are files of another kind.
        """
        with naming_output(path):
            target = Path(path)
            if target.exists():
                self._check_replaceable(target, inputs)
            else:
                target.resolve().parent.stat()
            suffix = target.suffix.lower()
            if _FORMAT_SUFFIXES.fullmatch(suffix) and suffix not in self.suffixes:
                raise ConfigError(
                    f"{suffix} names another format; end the name with {self.suffixes[0]}"
                )

    @contextmanager
    def replacing(self, path: PathName, inputs: Iterable[object] = ()) -> Iterator[Path]:
        """Gives a draft to write, which takes the place of `path` if the block ends well.

        The draft is in a folder that only this user can enter.
        """
        self.check(path, inputs)
        with naming_output(path):
            target = Path(path).resolve()
            with tempfile.TemporaryDirectory(prefix=".delegate-", dir=target.parent) as folder:
                draft = Path(folder, "draft")
                yield draft
                if self.sign:
                    self.sign(draft)
                if target.exists():
                    copy_access(target, draft)
                draft.replace(target)

    def _check_replaceable(self, target: Path, inputs: Iterable[object]) -> None:
        if not target.is_file():
            raise ConfigError("it is not a file")
        for other in inputs:
            with suppress(OSError, ValueError):
                if isinstance(other, str | os.PathLike) and target.samefile(other):
                    raise ConfigError("it is an input")
        if not (_is_blank(target) or self.recognises(target)):
            raise ConfigError(f"it exists and is not {self.noun}; name another file, or delete it")


def matching(pattern: bytes) -> Callable[[Path], bool]:
    """Recognises a file whose content, from its start, matches a regular expression."""

    def matches(path: Path) -> bool:
        with (
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            return re.match(pattern, content, re.DOTALL) is not None

    return matches


def _is_blank(path: Path) -> bool:
    return path.stat().st_size == 0 or matching(rb"\s*\Z")(path)


def copy_access(source: Path, draft: Path) -> None:
    """Gives the draft the mode, access list, group and owner of the file that it replaces."""
    earlier = source.stat()
    shutil.copystat(source, draft)
    os.utime(draft)
    if draft.stat().st_gid != earlier.st_gid:
        try:
            shutil.chown(draft, group=earlier.st_gid)
        except OSError:  # we are not in that group, and our own must not gain its rights
            draft.chmod(stat.S_IMODE(earlier.st_mode) & ~stat.S_IRWXG)
    if draft.stat().st_uid != earlier.st_uid:
        with suppress(OSError):  # only root may give a file away
            shutil.chown(draft, user=earlier.st_uid)


_ARCHIVE_COMMENT = b"Outputs written by npu-delegate"


def _sign_archive(path: Path) -> None:
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = _ARCHIVE_COMMENT


def _is_signed_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _ARCHIVE_COMMENT
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


_is_our_page = matching(
    rb"\s*<!doctype html>.{0,1024}"
    rb'<meta http-equiv="Content-Security-Policy" content="default-src &#39;none&#39;;'
    rb" script-src &#39;sha256-"
)
_is_our_trace = matching(rb'\{"traceEvents".*"displayTimeUnit": "ns", "otherData": \{"summary": ')

PAGE = OutputKind("a page that `--html` wrote", (".html", ".htm"), _is_our_page)
TRACE = OutputKind("a trace that `estimate` or a profile wrote", (".json",), _is_our_trace)
TFLITE = OutputKind("a TFLite file", (".tflite", ".lite"), matching(rb".{4}TFL3"))
# An ONNX file has no signature. It opens with its IR version, and then another field of a model.
ONNX = OutputKind(
    "an ONNX file", (".onnx",), matching(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a]")
)
EXTERNAL_DATA_HEADER = b"Weights written by npu-delegate\n"
EXTERNAL_DATA = OutputKind(
    "external data that `export` wrote", (".data",), matching(re.escape(EXTERNAL_DATA_HEADER))
)
PROFILE = OutputKind(
    "a profile that `probe` wrote", (".toml",), matching(rb"\s*# Written by `delegate probe`")
)
TEST = OutputKind(
    "a test that `shrink` wrote", (".py",), matching(rb'\s*"""Written by `delegate shrink`')
)
ARRAYS = OutputKind(
    "an .npz file that `run` or `shrink` wrote", (".npz",), _is_signed_archive, _sign_archive
)


def external_data_path(model: PathName) -> Path:
    """Where the weights of the ONNX file at that path go. It is beside what a link leads to."""
    with naming_output(model):
        target = Path(model).resolve()
    return target.with_name(f"{target.name}.data")


def write_onnx(
    path: PathName, content: bytes, data: Iterable[bytes] | None, inputs: Sequence[object]
) -> None:
    """Writes an ONNX file and any external data: both of them, or neither."""
    with ExitStack() as undo, ONNX.replacing(path, inputs) as draft:
        draft.write_bytes(content)
        if data is not None:
            beside = external_data_path(path)
            if beside.is_symlink():
                raise ConfigError(f"{printable(beside.name)} is a link, which runtimes refuse")
            with EXTERNAL_DATA.replacing(beside, inputs) as data_draft:
                with data_draft.open("wb") as file:
                    file.writelines(data)
                undo.enter_context(_restored_on_failure(beside, data_draft))


@contextmanager
def _restored_on_failure(target: Path, draft: Path) -> Iterator[None]:
    """Moves a file out of its draft's way, and puts it back unless the block ends well."""
    with tempfile.TemporaryDirectory(prefix=".delegate-", dir=target.parent) as folder:
        earlier = Path(folder, "earlier")
        try:
            if target.exists():
                copy_access(target, draft)
                target.rename(earlier)
            yield
        except BaseException:
            if earlier.exists():
                earlier.replace(target)
            elif not draft.exists():
                target.unlink(missing_ok=True)
            raise


@contextmanager
def naming_output(path: PathName) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ConfigError) as error:  # a loop of links is a RuntimeError
        problem = getattr(error, "strerror", None) or error
        raise ConfigError(f"{printable(os.fspath(path))}: cannot write it: {problem}") from None
