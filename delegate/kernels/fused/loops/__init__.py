"""The loops themselves. Importing this compiles them, or reads them from Numba's cache.

Arrays are flat. Offsets are unsigned, since a test for a negative index would stop a loop from
being vectorized. Rounding is IEEE's, as NumPy's is: `fastmath` is on only where sums are exact
integers, or of floats whose order is free.
"""

from delegate.kernels.fused.loops.elementwise import (
    ADD,
    MULTIPLY,
    SUBTRACT,
    add,
    combine_in_fixed_point,
    combine_to_even,
    look_up,
    look_up_pairs,
)
from delegate.kernels.fused.loops.packed import packed_product
from delegate.kernels.fused.loops.products import depthwise, depthwise_in_tiles, tiled_product
from delegate.kernels.fused.loops.rescaling import (
    AWAY,
    EVEN,
    FLOOR,
    FLOOR_THEN_EVEN,
    replace_sums,
    rescale,
    rescale_in_float32,
)
from delegate.kernels.fused.loops.transformers import (
    gelu_exponents,
    gelu_from_exponentials,
    mask_and_shift,
    scale_rows,
)
from delegate.kernels.fused.loops.vectors import LANES

__all__ = [
    "ADD",
    "AWAY",
    "EVEN",
    "FLOOR",
    "FLOOR_THEN_EVEN",
    "LANES",
    "MULTIPLY",
    "SUBTRACT",
    "add",
    "combine_in_fixed_point",
    "combine_to_even",
    "depthwise",
    "depthwise_in_tiles",
    "gelu_exponents",
    "gelu_from_exponentials",
    "look_up",
    "look_up_pairs",
    "mask_and_shift",
    "packed_product",
    "replace_sums",
    "rescale",
    "rescale_in_float32",
    "scale_rows",
    "tiled_product",
]
