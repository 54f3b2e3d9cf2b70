"""Helpers for tests of applications and devices."""

from delegate.testing.builder import ModelBuilder, Tensor
from delegate.testing.contract.conformance import Conformance, conform
from delegate.testing.contract.suite import CheckResult
from delegate.testing.placement import assert_delegated

__all__ = ["CheckResult", "Conformance", "ModelBuilder", "Tensor", "assert_delegated", "conform"]
