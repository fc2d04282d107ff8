"""k-means, which places a radial basis network's units and starts mixtures and hidden chains."""

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor

MOST_ROWS = 10_000


def k_means(points: Tensor, count: int, seed: int) -> Tensor:
    """The centres. With too few distinct points, each is one, and the rest lie around them."""
    generator = np.random.default_rng(seed)
    rows = points.detach().cpu().numpy()[generator.permutation(len(points))[:MOST_ROWS]]
    distinct = np.unique(rows.round(6), axis=0)
    if len(distinct) > count:
        centres = KMeans(count, n_init=1, max_iter=30, random_state=seed).fit(rows).cluster_centers_
    else:
        spare = generator.normal(generator.choice(distinct, count - len(distinct)), 0.5)
        centres = np.concatenate([distinct, spare])
    return points.new_tensor(centres)


def clusters(points: Tensor, count: int, seed: int) -> Tensor:
    """Each point's cluster, one-hot. Some clusters are empty if few points are distinct."""
    nearest = torch.cdist(points, k_means(points, count, seed)).argmin(1)
    return torch.eye(count, dtype=points.dtype)[nearest]
