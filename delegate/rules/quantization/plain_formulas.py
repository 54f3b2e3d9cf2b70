"""Functions that TFLite lacks, in ops that integer chips have.

`export`'s formulas keep float32's precision near 0, with comparisons and quotients. A quantized
tensor has no such precision to keep.
"""

from delegate.graph.builder import Builder
from delegate.graph.matching import need
from delegate.graph.value import Value
from delegate.ops import activations, logic, unary
from delegate.ops.elementwise import Mul
from delegate.rules.registry import When, rule

_LINEAR_ABOVE = 15
"""Past this, a softplus is its input in float32."""


@rule(When.BEFORE_QUANTIZING, logic.SelectV2)
def drop_threshold_of_softplus(emit: Builder, condition: Value, linear: Value, y: Value) -> Value:
    """PyTorch writes softplus(beta * x) / beta only up to a threshold, and x above it."""
    _, test = emit.match.writer(condition, logic.Greater)
    scaled, threshold = test.reads
    need(threshold.data is not None and (threshold.data >= _LINEAR_ABOVE).all())
    curve = y
    if scaled.key != linear.key:
        (x, beta), (curve, inverse) = (emit.match.writer(v, Mul)[1].reads for v in (scaled, y))
        need(x.key == linear.key and beta.data is not None and inverse.data is not None)
        need((abs(beta.operand.value * inverse.operand.value - 1) < 1e-6).all())
    _, softplus = emit.match.writer(curve, unary.Softplus)
    need(softplus.reads[0].key == scaled.key and y.shape == emit.outputs[0].shape)
    return y


@rule(When.PLAIN_FORMULAS, unary.Softplus)
def softplus_by_a_logistic(emit: Builder, x: Value) -> Value:
    need(x.type.kind == "float32")
    above_a_half = emit(activations.Logistic(), emit(unary.Abs(), x))
    return emit(activations.Relu(), x) - emit(unary.Log(), above_a_half)


@rule(When.PLAIN_FORMULAS, activations.Mish)
def mish_by_a_logistic(emit: Builder, x: Value) -> Value:
    need(x.type.kind == "float32")
    return x * emit(activations.Tanh(), emit(unary.Softplus(), x))


@rule(When.PLAIN_FORMULAS, unary.Log1p)
def log_of_one_more(emit: Builder, x: Value) -> Value:
    need(x.type.kind == "float32")
    return emit(unary.Log(), x + 1)


@rule(When.PLAIN_FORMULAS, unary.Expm1)
def one_less_than_exp(emit: Builder, x: Value) -> Value:
    need(x.type.kind == "float32")
    return emit(unary.Exp(), x) - 1
