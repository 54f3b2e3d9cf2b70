"""Reports on a model and a device."""

from delegate.reports.checking.checking import Check, Finding, check
from delegate.reports.comparing.comparison import compare
from delegate.reports.comparing.differences import ComparedNode, Comparison, Difference
from delegate.reports.estimating.estimation import estimate
from delegate.reports.estimating.family import Choice
from delegate.reports.estimating.figures import Estimate, EstimatedNode, EstimatedPartition
from delegate.reports.estimating.sweep import choose_chip
from delegate.reports.explaining.explanation import explain
from delegate.reports.explaining.findings import (
    Advice,
    Blocker,
    Explanation,
    Quantizing,
    SideBySide,
)
from delegate.reports.pages import write_html

__all__ = [
    "Advice",
    "Blocker",
    "Check",
    "Choice",
    "ComparedNode",
    "Comparison",
    "Difference",
    "Estimate",
    "EstimatedNode",
    "EstimatedPartition",
    "Explanation",
    "Finding",
    "Quantizing",
    "SideBySide",
    "check",
    "choose_chip",
    "compare",
    "estimate",
    "explain",
    "write_html",
]
