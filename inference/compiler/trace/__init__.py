"""Run a torch function once and record it as a graph."""

from .paths import trace_paths
from .tracer import Tracer, active_tracer, adjustable, held_fixed, is_readable, rows_at, tracing

__all__ = [
    "Tracer",
    "active_tracer",
    "adjustable",
    "held_fixed",
    "is_readable",
    "rows_at",
    "trace_paths",
    "tracing",
]
