"""A device, what it says of itself, and the user's options for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from delegate.device.client import checked
from delegate.device.protocol import Device, DeviceInfo, FloatPrecision, Verdict
from delegate.ir.model import AcceleratorModel
from delegate.planner.cache import QueryCache
from delegate.planner.options import Options
from delegate.planner.query_memory import QueryMemory
from delegate.rules.lowerings.signedness import lacking_kinds
from delegate.rules.registry import When, rules_named


@dataclass(frozen=True)
class Target:
    device: Device
    info: DeviceInfo
    options: Options
    cache: QueryCache | None = None
    memory: QueryMemory | None = field(default=None, kw_only=True)
    keeps_promises: bool = field(default=False, kw_only=True)
    """Whether the device prepares whatever it has permanently accepted."""
    stores_rules: bool = field(default=False, kw_only=True)
    """Whether the storable lowerings are allowed too, since they will be written into the file."""

    def remembering(self) -> "Target":
        """The target for one planning, which sends no query twice."""
        return self if self.memory else replace(self, memory=QueryMemory())

    def raising(self) -> "Target":
        """The target for a caller that plans around no failure."""
        return replace(self, options=replace(self.options, on_error="raise"))

    @property
    def has_promised_to_prepare(self) -> bool:
        """Whether all that it has accepted in this planning is known to prepare."""
        return bool(self.keeps_promises and self.memory and self.memory.are_acceptances_permanent)

    def with_cache(self, *, refresh: bool = False) -> "Target":
        """The target to plan one graph with. Its verdicts may come from `cache_dir`."""
        options = self.options
        if options.cache_dir is None:
            return self
        context = (self.info, self.compile_options)
        return replace(self, cache=QueryCache(options.cache_dir, context, refresh=refresh))

    @property
    def compile_options(self) -> dict[str, Any]:
        """The keyword arguments of each query and prepare."""
        names = ("allow_fp16", "preference", "priority")
        return {name: value for name in names if (value := getattr(self.options, name))}

    @property
    def float_precision(self) -> FloatPrecision:
        """The least precision that the device may compute float32 operations in."""
        return "float16" if self.options.allow_fp16 else self.info.float_precision

    @property
    def signedness(self) -> frozenset[str]:
        """The kinds of tensor that are converted to the other signedness."""
        return lacking_kinds(self.info) if self.allows("signedness") else frozenset()

    @property
    def prefers_qd8(self) -> bool:
        """Whether it is to quantize inputs by its own rule where the file writes out another."""
        hybrid = self.options.hybrid
        return hybrid == "qd8" or (hybrid == "auto" and "qd8" in (self.info.lowerings or ()))

    def allows(self, lowering: str) -> bool:
        """A device that lacks an op such as LAYER_NORM is always offered its parts."""
        rules = rules_named(lowering)
        if self.stores_rules and any(rule.storable for rule in rules):
            return True
        if self.info.lowerings is None:
            return not any(rule.when is When.NAMED for rule in rules)
        return lowering in self.info.lowerings or any(rule.is_default for rule in rules)

    def verdicts(self, model: AcceleratorModel) -> Sequence[Verdict]:
        return self.cache.verdicts(model, self._recall) if self.cache else self._recall(model)

    def _recall(self, model: AcceleratorModel) -> Sequence[Verdict]:
        if self.memory is None:
            return self._ask(model)
        context = (id(self.device), *self.compile_options.items())
        return self.memory.verdicts(model, context, self._ask)

    def _ask(self, model: AcceleratorModel) -> Sequence[Verdict]:
        return checked.verdicts(self.device, model, **self.compile_options)
