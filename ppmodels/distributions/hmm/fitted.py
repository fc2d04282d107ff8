"""What a fitted hidden Markov model says about its hidden states, in the user's terms."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppmodels.distributions.hmm.chain import HiddenChain
from ppmodels.distributions.hmm.paths import Chain, best_path, state_posteriors
from ppmodels.distributions.hmm.probabilities import to_probabilities
from ppmodels.frames import as_pandas
from ppmodels.process.fitted import Fitted
from ppmodels.process.sizes import Theta


class FittedHMM:
    """A classifier's `model_`.

    Members may number their states differently, so nothing here is averaged over them. Each result
    is that of one `member`, counted as in `votes`. A MAP fit has only member 0.
    """

    def __init__(self, effect: Callable[[Tensor, Theta], HiddenChain], fitted: Fitted) -> None:
        assert fitted.classes is not None
        self._effect, self._fitted, self._labels = effect, fitted, fitted.classes.tolist()
        self.alphabet = fitted.alphabet

    def state_posteriors(self, X: Any, y: Any = None, *, member: int = 0) -> list[NDArray[Any]]:
        """p(hₜ | x, c) for each sequence, (steps, states). Without y, c is the member's vote."""
        return self._for_each_sequence(state_posteriors, X, y, member)

    def viterbi(self, X: Any, y: Any = None, *, member: int = 0) -> list[NDArray[Any]]:
        """The likeliest path of each sequence, (steps,). Without y, c is the member's vote."""
        return self._for_each_sequence(best_path, X, y, member)

    def probabilities(self, steps: int | None = None, *, member: int = 0) -> dict[str, Any]:
        """`HMM.probabilities` as arrays, with the Gaussians in the units of the data."""
        result = to_probabilities(self._each_class(self._theta(member)), steps)
        if "mean" in result:
            unit = self._fitted.input_scale.nan_to_num(posinf=0)
            is_full = result["scale"].ndim > result["mean"].ndim
            result["mean"] = self._fitted.input_mean + unit * result["mean"]
            result["scale"] = (unit[:, None] if is_full else unit) * result["scale"]
        return {name: value.numpy() for name, value in result.items()}

    def _for_each_sequence(
        self, function: Callable[[Chain], Tensor], X: Any, y: Any, member: int
    ) -> list[NDArray[Any]]:
        x, theta = self._fitted.encode(X), self._theta(member)
        if y is None:
            c = (theta["class_logit"] + self._each_class(theta).log_prob(x[:, None])).argmax(-1)
        else:
            c = self._numbered(y, len(x))
        rows = function(self._effect(c, theta).given(x)).movedim(0, 1).numpy()
        lengths = x[..., -1].sum(1).long().tolist()
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    def _each_class(self, theta: Theta) -> HiddenChain:
        return self._effect(torch.arange(len(self._labels)), theta)

    def _theta(self, member: int) -> Theta:
        count = len(self._fitted.thetas["class_logit"])
        if not (isinstance(member, Integral) and 0 <= member < count):
            raise ValueError(f"member must be an integer from 0 to {count - 1}, not {member!r}.")
        theta = {name: value[member] for name, value in self._fitted.thetas.items()}
        if self._fitted.log_class_weights is not None:
            theta["class_logit"] = theta["class_logit"] + self._fitted.log_class_weights
        return theta

    def _numbered(self, y: Any, rows: int) -> Tensor:
        y = as_pandas(y)
        if np.shape(y) != (rows,):
            raise ValueError(f"y must hold one label for each of the {rows} sequences.")
        labels = np.asarray(y).tolist()
        if unknown := [label for label in labels if label not in self._labels]:
            raise ValueError(f"y has the label {unknown[0]!r}, but the classes are {self._labels}.")
        return torch.tensor([self._labels.index(label) for label in labels])
