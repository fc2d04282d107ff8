"""The Laplace method for a process: a Gaussian around its MAP network, and what that predicts."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ppmodels.estimators.fits import Fit
from ppmodels.estimators.training import Training
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.networks.laplace import LARGEST_DENSE, Approximation, ModeGaussian
from ppmodels.inference.networks.moderation import UncertainOutputs, linearised_outputs
from ppmodels.inference.networks.row_model import holding
from ppmodels.inference.networks.rows import row_count
from ppmodels.inference.results.posterior import Posterior
from ppmodels.likelihoods.table import likelihood_of
from ppmodels.process.contract import Theta

_ROWS_CHECKED = 256


def approximate(training: Training, single: Posterior) -> Fit:
    """Put a Gaussian around the weights of a MAP fit. Its scales stay as they are.

    A head that cannot be moved and widened, such as one for counts, predicts from draws instead.
    """
    process, sizes, found = training.process, training.sizes, dict(single.diagnostics)
    model = replace(training.row_model(), fixed=_held(single, found["fitted_sites"]), scales={})
    laplace = Approximation(model, _held(single, ()))
    units = row_count(laplace.joint) * training.log_unit
    evidence = replace(
        laplace.evidence,
        log_evidence=laplace.evidence.log_evidence - units,
        log_likelihood=laplace.evidence.log_likelihood - units,
        log_equivalent_modes=process.log_equivalent_modes(sizes),
    )
    advice, _ = list(found.pop("advice")), found.pop("converged")
    found |= {"well_determined": evidence.well_determined, "curvature": evidence.curvature}
    if evidence.curvature == "sketched" and evidence.well_determined > LARGEST_DENSE / 3:
        advice.append(
            f"The curvature of {evidence.weights} weights was sketched in {LARGEST_DENSE} "
            f"directions, too few for {evidence.well_determined:.0f} well-determined weights. The "
            "evidence is too high and the predictions are too wide. Use a smaller network."
        )
    is_linearised = likelihood_of(process, sizes).linearised(laplace.first_head) is not None
    z, narrowing = (laplace.gaussian.mode[None], 1.0) if is_linearised else laplace.members()
    if narrowing < 0.5:
        advice.append(
            "The posterior is far from Gaussian: draws from the Laplace approximation fit the "
            f"data only at {narrowing:.0%} of its width, to which they were narrowed. They "
            "understate the uncertainty. Use method='committee'."
        )
    posterior = model.posterior(laplace.joint, z[None], single.backend, found, advice)
    posterior.log_evidence = evidence.log_evidence
    if not is_linearised:
        return Fit(process, sizes, posterior, evidence)
    fit = ModeratedFit(process, sizes, posterior, evidence, gaussian=laplace.gaussian)
    if sizes.classes and "validation_log_loss" in found:
        narrowing = _narrowing(fit, training, found["validation_log_loss"])
        fit = replace(fit, gaussian=replace(fit.gaussian, root=narrowing * fit.gaussian.root))
    posterior.diagnostics["narrowed_by"] = narrowing
    return fit


def _narrowing(fit: "ModeratedFit", training: Training, held_out_loss: float) -> float:
    """The factor on the Gaussian's width at which it predicts its own rows well enough.

    Where classes are nearly separable, the likelihood is flat at the mode but steep close by, so
    the Gaussian is far too wide. A sound posterior predicts the rows that it has seen no worse than
    a single network does new ones, or else about as well as that network does these.
    """
    generator = torch.Generator().manual_seed(0)
    some = training.on_rows(torch.randperm(len(training.c), generator=generator)[:_ROWS_CHECKED])
    weights = torch.ones(len(some.c)) if some.weights is None else some.weights
    factors = [*(0.8**k for k in range(24)), 0.0]
    log_q = torch.cat([each.log_probabilities(factors) for each in fit.outputs(some.x)], 1)
    losses = -(log_q[:, range(len(some.c)), some.c] * weights).sum(1) / weights.sum()
    return factors[int((losses <= max(held_out_loss, float(losses[-1]) + 0.01)).int().argmax())]


def _held(single: Posterior, free: Collection[str]) -> Theta:
    return {name: values[0, 0] for name, values in single.samples.items() if name not in free}


@dataclass(frozen=True, kw_only=True)
class ModeratedFit(Fit):
    """The linearised network around the only draw, which is the mode."""

    gaussian: ModeGaussian

    has_closed_form = True

    def predictive_chunks(self, x: Tensor) -> Iterator[Tensor]:
        """The prediction itself, as a single member."""
        for outputs in self.outputs(x):
            if outputs.noise_root is None:
                yield outputs.log_probabilities()
            else:
                yield self._moments(outputs.mean[None], outputs.predictive_root())

    def member_chunks(self, x: Tensor) -> Iterator[Tensor]:
        """Linearised networks drawn from the Gaussian. Each has the noise of the mode."""
        noise = self.gaussian.member_noise()
        for outputs in self.outputs(x):
            if outputs.noise_root is None:
                yield outputs.members(noise).log_softmax(-1)
            else:
                yield self._moments(outputs.members(noise), outputs.noise_root)

    def log_density_chunks(self, x: Tensor, c: Tensor) -> Iterator[Tensor]:
        """The head, stretched about its mean to the predictive covariance: exact for a Gaussian."""
        start = 0
        for outputs in self.outputs(x):
            assert outputs.noise_root is not None
            rows = slice(start, start := start + len(outputs.mean))
            wide, narrow = outputs.predictive_root(), outputs.noise_root
            gap = c[rows].reshape(outputs.mean.shape) - outputs.mean
            gap = narrow @ torch.linalg.solve_triangular(wide, gap[..., None], upper=False)
            moved = (outputs.mean + gap[..., 0]).reshape(c[rows].shape)
            chunks = super().log_density_chunks(x[rows], moved)
            stretch = (wide.diagonal(0, -2, -1) / narrow.diagonal(0, -2, -1)).log().sum(-1)
            yield torch.cat(list(chunks), 1) - stretch

    def outputs(self, x: Tensor) -> Iterator[UncertainOutputs]:
        likelihood = likelihood_of(self.process, self.sizes)

        def linearised(head: Any) -> list[Tensor]:
            # Saved models may hold a Gaussian around a head of any kind.
            known = likelihood.linearised(head)
            return known or [head.mean, head.stddev.detach().flatten().diag_embed()]

        shape = (len(x),) if self.sizes.targets is None else (len(x), self.sizes.targets)
        unused = torch.zeros(shape, dtype=torch.int64 if self.sizes.classes else torch.float64)
        model = holding(self.process.conditional, _held(self.posterior, self.gaussian.sites))
        joint = LogJoint(model, (x[:1], unused[:1]), {"sizes": self.sizes})
        joint = joint.with_arguments((x, unused), joint.kwargs)
        return linearised_outputs(joint, self.gaussian, linearised)

    def _moments(self, means: Tensor, root: Tensor) -> Tensor:
        moments = torch.stack(torch.broadcast_tensors(means, root.norm(dim=-1)), -1)
        return moments if self.sizes.targets else moments[:, :, 0]
