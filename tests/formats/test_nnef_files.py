"""NNEF's containers, tensor files and text, well formed and not."""

import gzip
import io
import struct
import sys
import tarfile

import numpy as np
import pytest

from delegate import ModelError, Session, UnsupportedError
from delegate.formats.nnef import container, parsing
from tests.support.khronos import EXTENSIONS, Text, call

X, W = np.float32([1, 2, 3]), np.float32([10, 20, 30])


@pytest.fixture
def folder(tmp_path):
    g = Text()
    g.output(call("add", g.input(3), g.variable(values=W)))
    return g.save(tmp_path / "model")


def result(model, x=X):
    with Session(model) as session:
        (y,) = session.run(x).values()
    return y.tolist()


def packed(folder, root=".", extra=None, mode="w:gz"):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=mode) as archive:
        archive.add(folder, root)
        if extra:
            archive.addfile(extra, io.BytesIO(bytes(extra.size)))
    return stream.getvalue()


def member(name, **fields):
    info = tarfile.TarInfo(name)
    for key, value in fields.items():
        setattr(info, key, value)
    return info


def edit(folder, old, new):
    path = folder / "graph.nnef"
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.slow
def test_the_commands_take_each_form_of_path(folder, tmp_path, monkeypatch, cli):
    (tmp_path / "m.nnef.tgz").write_bytes(packed(folder))
    (tmp_path / "m.tar").write_bytes(packed(folder, "inner/model", mode="w"))
    np.save(tmp_path / "x.npy", X)
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    for path in ("model", "model/graph.nnef", "m.nnef.tgz", "m.tar"):
        for command, shown in ((["run", "--input=x.npy"], "[11. 22. 33.]"), (["explain"], "add")):
            status, out, _ = cli(*command, path, "--device=cpu")
            assert status == 0
            assert shown in out
    assert set(tmp_path.rglob("*")) == before


def test_the_bytes_of_an_archive(folder):
    assert result(packed(folder)) == [11, 22, 33]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (member("../out.dat"), "leads out of the archive"),
        (member("/out.dat"), "leads out of the archive"),
        (member("w.dat", type=tarfile.SYMTYPE, linkname="../w.dat"), "is a link"),
        (member("w.dat", type=tarfile.LNKTYPE, linkname="./graph.nnef"), "is a link"),
        (member("w.dat", type=tarfile.FIFOTYPE), "special file"),
        (member("w.dat", size=5000), "unpacked, the archive is above the limit of 4,096"),
        (member("w" * 20_000), "a header in the archive is above the limit"),
    ],
)
def test_members_that_are_refused(folder, monkeypatch, extra, message):
    monkeypatch.setattr(container, "MAX_UNPACKED_BYTES", 4096)
    with pytest.raises(ModelError, match=message):
        Session(packed(folder, extra=extra))


def test_archives_that_are_refused(folder, monkeypatch):
    whole = packed(folder)
    for content, message in (
        (whole[: len(whole) // 2], "not a whole tar"),
        (whole[:-8] + bytes(8), "not a whole tar: CRC"),
        (gzip.compress(b"some text"), "not a whole tar"),
        (packed(folder / "layer"), "has no graph.nnef"),
        (packed(folder, "a", member("b/graph.nnef")), "more than one model"),
    ):
        with pytest.raises(ModelError, match=message):
            Session(content)
    monkeypatch.setattr(container, "MAX_MEMBERS", 3)
    with pytest.raises(ModelError, match="limit of 3 members"):
        Session(whole)


def test_weights_come_only_from_the_folder(folder):
    edit(folder, b"'layer/", b"'/layer/")
    assert result(folder) == [11, 22, 33]
    inside, outside = folder / "layer/v0.dat", folder.parent / "v0.dat"
    inside.rename(outside)
    inside.symlink_to(outside)
    with pytest.raises(ModelError, match="link that leads out of the model's folder"):
        Session(folder)
    edit(folder, b"'/layer/", b"'../")
    with pytest.raises(ModelError, match=r'label "\.\./v0" leads out'):
        Session(folder)


def test_without_weights_it_is_planned_but_not_run(folder, npu):
    (folder / "layer/v0.dat").unlink()
    assert [(node.op, node.placement) for node in npu.plan(folder).nodes] == [("add", "device")]
    with pytest.raises(ModelError, match=r"weights.*layer/v0\.dat.*explained, but not run"):
        Session(folder, npu)


def test_every_stored_type(tmp_path):
    g, wanted = Text(), []
    x = g.input(values=np.ones(11, np.float32))
    kinds = {"f": "scalar", "i": "integer", "u": "integer", "b": "logical"}
    for dtype in map(np.dtype, "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 ?".split()):  # noqa: SIM905
        values = (np.arange(11) % 3 - (dtype.kind in "fi")).astype(dtype)
        g.output(f"cast<scalar>({g.variable(values=values, kind=kinds[dtype.kind])}) * {x}")
        wanted.append(values.astype(float).tolist())
    assert [y.tolist() for y in Session(g.save(tmp_path)).run(g.inputs).values()] == wanted


def stored(data, bits, code, shape=(3,), legacy=0):
    sizes = [*shape, *[0] * (8 - len(shape))]
    fields = struct.pack("<13I", len(data), len(shape), *sizes, bits, code, legacy)
    return (b"\x4e\xef\x01\x00" + fields).ljust(128, b"\0") + data


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (stored(b"\x1f\x70", 4, 2), [1, 15, 7]),
        (stored(b"\x1f\x70", 4, 3), [1, -1, 7]),
        (stored(b"\xff\x00\x02", 8, 1, legacy=1), [-1, 0, 2]),
    ],
)
def test_packed_and_legacy_integers(folder, content, wanted):
    (folder / "layer/v0.dat").write_bytes(content)
    entry = "zero_point = 0, scale = 1.0, bits = 8, signed = true, symmetric = false"
    (folder / "graph.quant").write_text(f'"t1_0": zero_point_linear_quantize({entry});')
    assert result(folder, X * 0) == wanted


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs", "not an NNEF tensor file"),
        (stored(bytes(12), 32, 0, (1, 3)), r"shape \[1, 3\], but the graph declares \[3\]"),
        (stored(bytes(12), 32, 0)[:-1], "needs 12 bytes.*holds 11"),
        (stored(bytes(3), 8, 0), "cannot have 8 bits"),
        (stored(bytes(3), 8, 2), "graph.quant does not say"),
        (stored(bytes(1), 1, 5), "holds bool, but the graph declares the type scalar"),
    ],
    ids=range(6),
)
def test_a_tensor_file_must_match_its_declaration(folder, content, message):
    (folder / "layer/v0.dat").write_bytes(content)
    with pytest.raises(ModelError, match=f'variable "t1_0": "layer/v0.dat": .*{message}'):
        Session(folder)


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_text_as_editors_save_it(folder, ending):
    edit(folder, b"version", b"\xef\xbb\xbf# caf\xe9's extension {x};\nversion")
    edit(folder, b"\n", ending)
    assert result(folder / "graph.nnef") == [11, 22, 33]


def test_syntax_errors_name_the_file_and_the_line(folder):
    (folder / "graph.quant").write_text('\n"t0_0" linear_quantize();')
    with pytest.raises(ModelError, match=r"model: graph\.quant, line 2, column 8: expected"):
        Session(folder)
    edit(folder, b"add(", b"addd(")
    with pytest.raises(ModelError, match=r"model: graph\.nnef, line 8, column \d+: .*'addd'"):
        Session(folder)


def test_a_vendors_extension_is_named(folder):
    edit(folder, EXTENSIONS.encode(), b"extension ACME_loops v2;")
    with pytest.raises(UnsupportedError, match='extension "ACME_loops v2"'):
        Session(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = f(x, n = n);", "crashed the NNEF parser"),
        ("y = tile(x, repeats = [1] * 2000000000);", "bytes to parse"),
        ("y = tile(x, repeats = [slow(n = n)]);", "limit of 1 s"),
    ],
)
def test_text_that_the_parser_does_not_survive(tmp_path, monkeypatch, body, message):
    limit = ("PARSER_BYTES", 2**28) if "bytes" in message else ("PARSER_SECONDS", 1)
    monkeypatch.setattr(parsing, *limit)
    g = Text(
        fragments=f"""
        fragment slow(n: integer) -> (m: integer) {{
            m = slow(n = n - 1) * slow(n = n - 1) if n > 0 else 1;
        }}
        fragment f(x: tensor<scalar>, n: integer) -> (y: tensor<scalar>) {{ {body} }}
        """
    )
    g.output(call("f", g.input(3), n=60))
    with pytest.raises(ModelError, match=message):
        Session(g.save(tmp_path))


def test_without_the_extra_the_error_gives_the_command(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "nnef", None)
    monkeypatch.delitem(sys.modules, "delegate.formats.nnef.model", raising=False)
    with pytest.raises(UnsupportedError, match=r"pip install 'npu-delegate\[nnef\]'"):
        Session(folder)
