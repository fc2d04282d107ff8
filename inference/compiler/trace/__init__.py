"""Run a torch function once and record it as a graph."""

from .paths import trace_paths
from .tracer import Tracer, active_tracer, adjustable, held_fixed, is_readable, tracing

__all__ = [
    "Tracer",
    "active_tracer",
    "adjustable",
    "held_fixed",
    "is_readable",
    "trace_paths",
    "tracing",
]
