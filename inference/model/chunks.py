"""How much to work on at once, so that memory does not grow with the job."""

VALUES_AT_ONCE = 2**22  # 32 MB in float64


def at_once(values_each: int) -> int:
    """How many rows, draws or members to take together, if each needs so many values."""
    return max(VALUES_AT_ONCE // max(values_each, 1), 1)
