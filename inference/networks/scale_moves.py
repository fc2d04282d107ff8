"""The changes of a prior's scales that a search tries.

A scale that is a single number belongs to a layer. One in a vector, as a rule, to an input.
"""

import torch
from torch import Tensor

from .evidence import Scales

_LADDER = (-3.0, -0.8, -0.4, 0.0, 0.45, 0.9)  # added to the log of each layer's scale
_RUNG = 0.4


class ScaleMoves:
    def __init__(self, scales: Scales) -> None:
        latents = {name: scales.joint.latents[name] for name in scales.of_weights}
        self._vectors = [each.span for each in latents.values() if each.shape.numel() > 1]
        single = [name for name, each in latents.items() if each.shape.numel() == 1]
        self._scales, self.is_layer = scales, scales.mask(single or latents)
        self.rungs = torch.tensor(_LADDER if self.is_layer.any() else [0.0], dtype=torch.float64)

    def from_networks(self, z: Tensor) -> dict[str, Tensor]:
        """What to add to each of the points z. Each one's scales follow its own weights."""
        if not self.is_layer.any():
            return {"longer": torch.zeros_like(z)}
        sizes = torch.stack([self._scales.mean_squares(point) for point in z])
        sizes, is_layer = sizes.clamp(min=1e-9), self.is_layer.to(z).expand(z.shape)
        moves = {"tighter": -_RUNG * is_layer, "wider": _RUNG * is_layer}
        moves["each layer"] = sizes.log() / 2 * is_layer
        for span in self._vectors:  # automatic relevance determination
            change = (sizes[:, span] / sizes[:, span].mean(1, keepdim=True)).log() / 2
            moves.setdefault("each input", torch.zeros_like(z))[:, span] = change.clamp(-1, 1)
        return moves
