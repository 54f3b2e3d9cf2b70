"""Reports on a model and a device."""

from delegate.reports.check.checking import Check, Finding, check
from delegate.reports.compare.comparison import compare
from delegate.reports.compare.differences import ComparedNode, Comparison, Difference
from delegate.reports.estimate.estimation import estimate
from delegate.reports.estimate.family import Choice
from delegate.reports.estimate.figures import Estimate, EstimatedNode, EstimatedPartition
from delegate.reports.explain.explanation import explain
from delegate.reports.explain.findings import Advice, Blocker, Explanation, Quantizing, SideBySide
from delegate.reports.html import write_html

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
    "compare",
    "estimate",
    "explain",
    "write_html",
]
