"""The contract of a process. It imports no method and no compiler."""
