"""The warnings that users see, and the reasons a back end gives for declining a model."""


class ConvergenceWarning(UserWarning):
    """A fit finished, but its answer is doubtful. The message says what to do."""


class FallbackWarning(UserWarning):
    """A model runs on a slower back end. The message says what caused it."""


class NotLowerable(ValueError):
    """The function is a fixed graph, but the native back end has no code for it."""


class NotTraceable(ValueError):
    """The function is not a fixed graph: Python looks at values that differ between chains."""
