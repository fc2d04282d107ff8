"""What needs a model of independent rows: the committee, the evidence, early stopping."""
