"""A Delegate as a plug-in for LiteRT's own interpreter."""

from delegate.litert import hook as hook  # first, since it says what is missing
from delegate.litert.plugin import LiteRtDelegate

__all__ = ["LiteRtDelegate"]
