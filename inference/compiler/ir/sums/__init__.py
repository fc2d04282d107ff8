"""Algebra that makes the long sums of a log density cheaper."""

from .rewriting import simplified

__all__ = ["simplified"]
