"""Turns a module that was prepared for quantization into one that exports with its scales.

All of it works on a copy. PyTorch has two such flows: PT2E, which is now in torchao, and the older
one of `prepare_qat` and `prepare_qat_fx`, whose converted modules cannot be exported.
"""

import copy
import importlib
from typing import Any

import torch
from torch.nn.utils import parametrize

from delegate.errors import UnsupportedError
from delegate.text import quoted

_PT2E = {
    "torchao": ("torchao.quantization.pt2e", "torchao.quantization.pt2e.quantize_pt2e"),
    "torch": ("torch.ao.quantization", "torch.ao.quantization.quantize_pt2e"),
}
"""By the package of the observers: where `move_exported_model_to_eval` and `convert_pt2e` are."""
_INT8 = (-128, 127)
_USE_QAT = "give the module as it is after prepare_qat or prepare_qat_fx, before convert"
_USE_FLOAT = "or give the float module, and fit will quantize it"


def is_exported(module: torch.nn.Module) -> bool:
    """Whether it came from `torch.export`, so that its graph has fixed its mode."""
    if not isinstance(module, torch.fx.GraphModule):
        return False
    return any("val" in node.meta for node in module.graph.nodes)


def has_observers(module: torch.nn.Module) -> bool:
    return any(map(_is_observer, module.modules()))


def refuse_packed_weights(module: torch.nn.Module) -> None:
    for name, layer in module.named_modules():
        if hasattr(layer, "_packed_params"):
            raise UnsupportedError(
                f"{quoted(name or type(layer).__name__)} has packed integer weights, which PyTorch"
                f" cannot export; {_USE_QAT}, {_USE_FLOAT}"
            )


def with_fixed_scales(module: torch.nn.Module) -> torch.nn.Module:
    """A copy, in which each observer has become a rounding to the scale that it has now."""
    _check_observed(module)
    module = copy.deepcopy(module).cpu()
    if is_exported(module):
        return _converted_pt2e(module)
    return _frozen("", module.eval())


def _is_observer(module: torch.nn.Module) -> bool:
    """A fake quantizer is one too. Each flow has classes of its own."""
    kinds = {kind.__name__ for kind in type(module).__mro__}
    return not kinds.isdisjoint(["FakeQuantizeBase", "ObserverBase"])


def _check_observed(module: torch.nn.Module) -> None:
    """Some observers may be unused, and a module that has only fixed scales needs no data."""
    minima = [getattr(each, "min_val", None) for each in filter(_is_observer, module.modules())]
    seen = [bool(x.numel() and x.isfinite().all()) for x in minima if x is not None]
    if seen and not any(seen):
        raise UnsupportedError(
            "its observers have seen no data, and so it has no scales; train it or run it on"
            " typical inputs first"
        )


def _converted_pt2e(module: torch.nn.Module) -> torch.nn.Module:
    observer = next(filter(_is_observer, module.modules()))
    is_torchao = any(kind.__module__.startswith("torchao") for kind in type(observer).__mro__)
    modes, conversion = map(importlib.import_module, _PT2E["torchao" if is_torchao else "torch"])
    converted = conversion.convert_pt2e(module)
    modes.move_exported_model_to_eval(converted)
    return converted


class FixedRounding(torch.nn.Module):  # type: ignore[misc]
    """What a fake quantizer does once it no longer observes, in int8."""

    def __init__(self, name: str, quantizer: Any, *, is_for_weights: bool) -> None:
        super().__init__()
        low, high = quantizer.quant_min, quantizer.quant_max
        offset = 128 if low >= 0 else 0
        if low - offset < _INT8[0] or high - offset > _INT8[1]:
            raise UnsupportedError(
                f"{quoted(name)} rounds to {low} to {high}, which is more than 8 bits; use an 8-bit"
                f" qconfig, or prepare_qat_pt2e, {_USE_FLOAT}"
            )
        scale, zero_point = quantizer.scale.detach(), quantizer.zero_point.detach().round()
        self._axis = quantizer.ch_axis if scale.numel() > 1 else None
        self._numbers = float(scale[0]), int(zero_point[0]) - offset
        self.register_buffer("scale", scale.float())
        self.register_buffer("zero_point", zero_point.int() - offset)
        # Like PyTorch's own kernels, activations use all 8 bits whatever they were trained with.
        self._limits = (low - offset, high - offset) if is_for_weights else _INT8

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._rounded(x, _INT8)

    def clamp(self, weights: torch.Tensor) -> None:
        """ONNX has only the full range, so weights are brought within theirs beforehand."""
        weights.data = self._rounded(weights.detach(), self._limits)

    def _rounded(self, x: torch.Tensor, limits: tuple[int, int]) -> torch.Tensor:
        if self._axis is None:
            return torch.fake_quantize_per_tensor_affine(x, *self._numbers, *limits)
        return torch.fake_quantize_per_channel_affine(
            x, self.scale, self.zero_point, self._axis, *limits
        )


def _frozen(name: str, module: torch.nn.Module) -> torch.nn.Module:
    if _is_observer(module):
        return _rounding(name, module, is_for_weights=False)
    # `named_children` would give a quantizer that is shared under only one of its names.
    for own, child in list(module.named_modules(remove_duplicate=False)):
        if own and "." not in own and own != "weight_fake_quant":
            setattr(module, own, _frozen(f"{name}.{own}".lstrip("."), child))
    return _frozen_layer(name, module) if hasattr(module, "weight_fake_quant") else module


def _frozen_layer(name: str, layer: Any) -> torch.nn.Module:
    """A batch norm is folded first, since the weights were trained to be rounded so."""
    rounding = _rounding(f"{name}.weight_fake_quant", layer.weight_fake_quant, is_for_weights=True)
    if hasattr(layer, "bn"):
        plain = layer.to_float()
        weighted = plain[0] if isinstance(plain, torch.nn.Sequential) else plain
        layer = torch.nn.Sequential(
            plain, getattr(layer, "activation_post_process", torch.nn.Identity())
        )
    else:
        weighted, layer.weight_fake_quant = layer, torch.nn.Identity()
    if isinstance(rounding, FixedRounding):
        rounding.clamp(weighted.weight)
        parametrize.register_parametrization(weighted, "weight", rounding)
    return layer


def _rounding(name: str, quantizer: Any, *, is_for_weights: bool) -> torch.nn.Module:
    if not hasattr(quantizer, "fake_quant_enabled") or not quantizer.fake_quant_enabled.any():
        return torch.nn.Identity()  # as in the module's own forward
    return FixedRounding(name, quantizer, is_for_weights=is_for_weights)
