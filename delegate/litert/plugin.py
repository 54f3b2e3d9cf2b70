"""LiteRtDelegate: what an application hands to `ai_edge_litert.interpreter.Interpreter`."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

from delegate.errors import ConfigError, DelegateError, ModelError
from delegate.litert import hook, native
from delegate.litert.claims import Chooser, Claim, Placer, constant_nodes, with_litert
from delegate.litert.groups import GroupKernel, NodeSubset, SubgraphRun
from delegate.litert.identity import FileIdentity
from delegate.litert.outcome import as_run
from delegate.planner.plan import Plan
from delegate.planner.report import report
from delegate.session.delegate import Delegate, link_of
from delegate.session.fallbacks import Fallback, FallbackLog
from delegate.session.loading import ModelLike, parse
from delegate.session.parsed import ParsedModel


class LiteRtDelegate(hook.NativeDelegate):
    """Lets LiteRT's interpreter run a model on a Delegate's device, and the rest by itself.

    Pass it in `experimental_delegates`, to any number of interpreters of the same file.

    Args:
        model: The TFLite file that the interpreter is given, in any form that `load` takes or
            returns.
        device: The device, and the options for placing the model on it.

    Attributes:
        error: The exception behind the latest failure that LiteRT was told of, or None. LiteRT
            itself raises only RuntimeError or ValueError, with that exception's text.
    """

    def __init__(self, model: ModelLike, device: Delegate) -> None:
        hook.check_version()
        self.error: BaseException | None = None
        self._claimant = _ModelClaimant(model, device, partial(_keep, weakref.ref(self)))
        super().__init__(native.register(self._claimant))

    @property
    def plan(self) -> Plan:
        """Where each node runs, and why, in the interpreter that has used the plug-in last."""
        return self._claimant.plan()

    @property
    def fallbacks(self) -> list[Fallback]:
        """The latest times that our CPU path stood in for the device, oldest first."""
        return self._claimant.log.events()

    def close(self) -> None:
        """Frees the models on the device, so its interpreters fail. The Delegate stays open."""
        self._claimant.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _keep(owner: weakref.ref[LiteRtDelegate], error: BaseException) -> None:
    """A traceback leads to the frames that hold the interpreter, so only our own bugs keep one."""
    if isinstance(error, DelegateError) or not isinstance(error, Exception):
        error.__traceback__ = error.__context__ = None
    if plug_in := owner():
        plug_in.error = error


def _tflite_bytes(parsed: ParsedModel) -> bytes:
    """Refuses what LiteRT's interpreter cannot follow."""
    name = parsed.model.name
    if parsed.model.tflite is None:
        raise ModelError(f"{name}: LiteRT reads only TFLite files; run this one in a Session")
    if parsed.signature is not None or parsed.input_shapes or parsed.custom_ops:
        raise ConfigError(
            f"{name}: LiteRT's interpreter chooses the signature and the shapes, and runs custom"
            " ops itself; load the model without signature, input_shapes and custom_ops"
        )
    return parsed.model.tflite


class _ChosenNodes(NamedTuple):
    claim: Claim
    groups: Sequence[NodeSubset]


class _ModelClaimant:
    """The part of a plug-in that its interpreters keep alive, through their kernels.

    Nothing here may lead back to an interpreter: the collector cannot see that cycle.
    """

    def __init__(
        self, source: ModelLike, device: Delegate, keep: Callable[[BaseException], None]
    ) -> None:
        self._device = device  # an embedded server lives as long as its Delegate
        self._link = link_of(device)
        self._keep = keep
        self._target = self._link.target
        parsed = parse(source)
        self._file = FileIdentity(_tflite_bytes(parsed), parsed.model.name)
        self._planning = parsed.planning(self._target)
        self.log = FallbackLog()
        self._placers = {
            index: Placer(inference, self._link, self.log)
            for index, inference in self._planning.first_inferences().items()
        }
        self._planning.check_placement(with_litert(p.first) for p in self._placers.values())
        self._choices: dict[int, _ChosenNodes] = {}
        """By subgraph, for the next interpreter to share."""
        self._used: dict[int, _ChosenNodes] = {}
        """By subgraph, those of the interpreter that has used the plug-in last."""
        self._groups: weakref.WeakSet[NodeSubset] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._closed = False

    def failed(self, error: BaseException) -> None:
        self._keep(error)

    def claim(self, offer: native.Offer) -> None:
        """LiteRT calls this for each subgraph, and again whenever it has undone its delegates."""
        index, available = self._file.recognize(offer)
        if index not in self._placers:
            return
        with self._lock:
            if self._closed:
                raise DelegateError("the LiteRtDelegate is closed")
            self._link.check_usable()
            if (placer := self._placers[index]).is_provisional:
                self._choices.pop(index, None)
                self._placers[index] = Placer(placer.first.inference, self._link, self.log)
            choice = self._choices.get(index)
            if not (
                choice
                and choice.claim.available == available
                and choice.claim.subsets == offer.preview(choice.claim.nodes)
            ):
                choice = self._choices[index] = self._choose(index, available, offer)
        claim, groups = self._used[index] = choice
        used = partial(self._used.__setitem__, index, choice)
        invocation = SubgraphRun(self._target.options.run_timeout)
        kernels = [GroupKernel(group, used, self.failed, invocation) for group in groups]
        offer.replace(claim.nodes, dict(zip(claim.subsets, kernels, strict=True)))

    def plan(self) -> Plan:
        schedules = {}
        shown = dict(self._planning.inferences)
        for index, placer in self._placers.items():
            if choice := self._used.get(index):
                claim, groups = choice
                schedules[index], shown[index] = as_run(claim.schedule, groups, shown[index])
            else:
                schedules[index] = with_litert(placer.first)
        return report(self._target, self._planning.model, schedules, shown)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for group in list(self._groups):
                group.close()

    def _choose(self, index: int, available: frozenset[int], offer: native.Offer) -> _ChosenNodes:
        placer = self._placers[index]
        first = placer.first
        claim = Chooser(placer, self._file, available, offer.preview).choose()
        self._planning.check_placement([claim.schedule])
        constants = {i: n for n in constant_nodes(first.inference) for i in n.operation.outputs}
        groups = [
            NodeSubset(first.inference, subset, claim.wanted, constants, self._link, self.log)
            for subset in claim.subsets
        ]
        self._groups.update(groups)
        return _ChosenNodes(claim, groups)
