"""Float32 erfc and tanh by fdlibm's methods, which glibc uses before version 2.41.

They miss the last bit now and then. LiteRT fills GELU's tables with them, and in int16 that shows.
"""

import numpy as np

from delegate.ir.tensors import Array
from delegate.kernels.tables import rounded_once

# Numerators and denominators for each range of erfc, lowest power first.
# fmt: off
_NEAR_ZERO = (
    (0.12837916613, -0.32504209876, -0.028481749818, -5.7702702470e-3, -2.3763017452e-5),
    (1, 0.39791721106, 0.0650222525, 5.0813062117e-3, 1.3249473704e-4, -3.9602282413e-6))
_NEAR_ONE = (
    (-2.3621185683e-3, 0.41485610604, -0.37220788002, 0.31834661961, -0.11089469492,
     0.035478305072, -2.1663755178e-3),
    (1, 0.10642088205, 0.54039794207, 0.071828655899, 0.12617121637, 0.013637083583,
     0.011984500103))
_TAIL = (
    (-9.8649440333e-3, -0.6938585639, -10.558626175, -62.375331879, -162.39666748, -184.60508728,
     -81.287437439, -9.8143291473),
    (1, 19.65127182, 137.65776062, 434.56588745, 645.38726807, 429.00814819, 108.63500214,
     6.5702495575, -0.060424413532))
_FAR_TAIL = (
    (-9.864943102e-3, -0.79928326607, -17.757955551, -160.63638306, -637.56646729, -1025.0950928,
     -483.51919556),
    (1, 30.338060379, 325.79251099, 1536.7296143, 3199.8581543, 2553.050293, 474.52853394,
     -22.440952301))
_EXPM1 = (1, -0.033333335072, 1.5873016091e-3, -7.936507609e-5, 4.0082177293e-6, -2.0109921195e-7)
# fmt: on
_ERF_OF_ONE = np.float32(0.84506291151)
_LN2_HIGH, _LN2_LOW = 0.69313812256, 9.0580006145e-6


def erfc(x: Array) -> Array:
    size, exp = np.minimum(abs(x), 28), rounded_once(np.exp)
    excess = x * _ratio(_NEAR_ZERO, x * x)
    small = np.where(x < 0.25, 1 - (x + excess), 0.5 - (excess + (x - 0.5)))
    excess = _ratio(_NEAR_ONE, size - 1)
    middle = np.where(x > 0, (1 - _ERF_OF_ONE) - excess, 1 + (_ERF_OF_ONE + excess))
    far = np.maximum(size, 1)
    inverse, head = 1 / (far * far), (far.view(np.int32) & -(2**13)).view(np.float32)
    excess = np.where(far < 1 / 0.35, _ratio(_TAIL, inverse), _ratio(_FAR_TAIL, inverse))
    tail = exp(-head * head - 0.5625) * exp((head - far) * (head + far) + excess) / far
    return np.asarray(
        np.select([size < 0.84375, size < 1.25, x > 0], [small, middle, tail], 2 - tail)
    )


def tanh(x: Array) -> Array:
    size = np.minimum(abs(x), 10)  # where the result has reached 1
    t = _expm1(np.where(size < 1, -2 * size, 2 * size))
    return np.asarray(np.copysign(np.where(size < 1, -t / (t + 2), 1 - 2 / (t + 2)), x))


def _expm1(x: Array) -> Array:
    """For x from -2 to 0, and from 2 to 20: as 2**k * exp(r) - 1, with a small r."""
    k = np.trunc(x * 1.4426950216 + np.copysign(0.5, x))
    high, low, power = x - k * _LN2_HIGH, k * _LN2_LOW, np.ldexp(np.float32(1), k.astype(int))
    r = high - low
    lost, half_square = (high - r) - low, r * (r / 2)
    series = _polynomial(_EXPM1, half_square)
    t = 3 - series * (r / 2)
    error = half_square * ((series - t) / (6 - r * t))
    gap = r * (error - lost) - lost - half_square - r
    below = [r - (r * error - half_square), -gap / 2 - 0.5, (1 - gap) * power - 1]
    return np.asarray(np.select([k == 0, k == -1, k < 0], below, (1 - 1 / power - gap) * power))


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    return np.asarray(np.polyval(np.array(coefficients[::-1], np.float32), x))


def _ratio(pair: tuple[tuple[float, ...], tuple[float, ...]], x: Array) -> Array:
    return np.asarray(_polynomial(pair[0], x) / _polynomial(pair[1], x))
