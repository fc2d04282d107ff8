"""The Laplace method for a process: a Gaussian around its MAP network, and what that predicts."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from ppmodels.estimators.draws import Draws
from ppmodels.inference.errors import advise
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.networks.laplace import LARGEST_DENSE, Evidence, Gaussian, approximate
from ppmodels.inference.networks.moderation import Outputs, linearised_outputs, member_noise
from ppmodels.inference.results.posterior import Posterior
from ppmodels.process.contract import Process, Theta
from ppmodels.process.sizes import Sizes

Samples = Mapping[str, Tensor]


def _weights_model(
    process: Process, sizes: Sizes, mode: Samples, free: Collection[str], x: Tensor, c: Tensor
) -> LogJoint:
    """The conditional, with every site but the free ones held at the mode and hidden."""
    held = {name: values[0, 0] for name, values in mode.items() if name not in free}
    model: Any = poutine.block(poutine.condition(process.conditional, data=held), hide=list(held))
    return LogJoint(model if held else process.conditional, (x, c), {"sizes": sizes})


def moderate(
    process: Process,
    sizes: Sizes,
    single: Posterior,
    mode: Theta,
    x: Tensor,
    c: Tensor,
    log_unit: float,
) -> tuple[Posterior, Gaussian, Evidence]:
    """Put a Gaussian around a MAP fit. `log_unit` is the log Jacobian from one row's c to its y."""
    joint = _weights_model(process, sizes, mode, single.diagnostics["fitted_sites"], x, c)
    gaussian, found = approximate(joint, joint.unconstrain(lambda site: mode[site["name"]][0, 0]))
    evidence = replace(
        found,
        log_evidence=found.log_evidence - len(c) * log_unit,
        log_likelihood=found.log_likelihood - len(c) * log_unit,
        log_equivalent_modes=process.log_equivalent_modes(sizes),
    )
    advice = []
    if found.curvature == "sketched" and found.well_determined > LARGEST_DENSE / 3:
        advice.append(
            f"The curvature of {found.weights} weights was sketched in {LARGEST_DENSE} "
            f"directions, too few for {found.well_determined:.0f} well-determined weights. The "
            "evidence is too high and the predictions are too wide. Use a smaller network."
        )
    advise(advice)
    diagnostics = single.diagnostics | {
        "converged": single.diagnostics["converged"] and not advice,
        "advice": single.diagnostics["advice"] + advice,
        "well_determined": found.well_determined,
        "noise_widened_by": 1.0,
        "curvature": found.curvature,
    }
    posterior = Posterior(mode, single.backend, diagnostics)
    posterior.log_evidence = evidence.log_evidence
    return posterior, gaussian, evidence


@dataclass(frozen=True)
class Moderated(Draws):
    """The linearised network around the only draw, which is the mode."""

    gaussian: Gaussian

    def predictive_chunks(self, x: Tensor) -> Iterator[Tensor]:
        """The prediction itself, as a single member."""
        for outputs in self._outputs(x):
            if self.sizes.classes is not None:
                yield outputs.log_probabilities()[None]
            else:
                yield self._moments(outputs.mean[None], outputs.predictive_root())

    def member_chunks(self, x: Tensor) -> Iterator[Tensor]:
        """Linearised networks drawn from the Gaussian. Each has the noise of the mode."""
        noise = member_noise(self.gaussian)
        for outputs in self._outputs(x):
            if outputs.noise_root is None:
                yield outputs.members(noise).log_softmax(-1)
            else:
                yield self._moments(outputs.members(noise), outputs.noise_root)

    def log_density_chunks(self, x: Tensor, c: Tensor) -> Iterator[Tensor]:
        """The head, stretched about its mean to the predictive covariance: exact for a Gaussian."""
        start = 0
        for outputs in self._outputs(x):
            assert outputs.noise_root is not None
            rows = slice(start, start := start + len(outputs.mean))
            wide, narrow = outputs.predictive_root(), outputs.noise_root
            gap = c[rows].reshape(outputs.mean.shape) - outputs.mean
            gap = narrow @ torch.linalg.solve_triangular(wide, gap[..., None], upper=False)
            moved = (outputs.mean + gap[..., 0]).reshape(c[rows].shape)
            chunks = super().log_density_chunks(x[rows], moved)
            stretch = (wide.diagonal(0, -2, -1) / narrow.diagonal(0, -2, -1)).log().sum(-1)
            yield torch.cat(list(chunks), 1) - stretch

    def _outputs(self, x: Tensor) -> Iterator[Outputs]:
        if self.sizes.classes is not None:
            unused = torch.zeros(len(x), dtype=torch.int64)
        else:
            shape = () if self.sizes.targets is None else (self.sizes.targets,)
            unused = torch.zeros((len(x), *shape), dtype=torch.float64)
        sites = self.gaussian.sites
        joint = _weights_model(self.process, self.sizes, self.samples, sites, x[:1], unused[:1])
        return linearised_outputs(joint.with_arguments((x, unused), joint.kwargs), self.gaussian)

    def _moments(self, means: Tensor, root: Tensor) -> Tensor:
        moments = torch.stack(torch.broadcast_tensors(means, root.norm(dim=-1)), -1)
        return moments if self.sizes.targets else moments[:, :, 0]
