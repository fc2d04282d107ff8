"""Small models in the idioms that people use, by theme. Importing a theme enters it in `CORPUS`."""

from . import discrete, handlers, priors, pyros_own, regressions, series, torch_code  # noqa: F401
from .case import CORPUS, Case

__all__ = ["CORPUS", "Case"]
