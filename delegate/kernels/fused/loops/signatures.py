"""The types that the loops are compiled for, and how they are compiled."""

from numba import types


def _flat(dtype: types.Type, *, is_written: bool = False) -> types.Array:
    return types.Array(dtype, 1, "C", readonly=not is_written)


SINGLES, DOUBLES, INTS = map(_flat, (types.float32, types.float64, types.int64))
OUT_SINGLES, OUT_DOUBLES = (_flat(each, is_written=True) for each in (types.float32, types.float64))
OFFSETS = _flat(types.uint64)
INT, FLOAT = types.int64, types.float32
OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy"}
