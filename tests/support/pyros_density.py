"""A model's log density on unconstrained space, by Pyro alone. Nothing here comes from ppmodels."""

import itertools
import math

import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.infer.mcmc.util import TraceEinsumEvaluator, initialize_model
from pyro.poutine.util import site_is_subsample
from torch.distributions import biject_to, transform_to


def _with_gradients(function):
    def at_rows(z):
        z = z.clone().requires_grad_()
        values = torch.stack([function(point) + 0 * point.sum() for point in z])
        return values.detach(), torch.autograd.grad(values.sum(), z)[0]

    return at_rows


def _cut(z, shapes):
    parts = z.split([math.prod(shape) for shape in shapes.values()]) if shapes else []
    return {name: x.view(shapes[name]) for name, x in zip(shapes, parts, strict=True)}


def _anywhere(site=None):
    """Pyro's own strategies draw from the prior first, which an improper one refuses."""
    if site is None:
        return _anywhere
    onto = transform_to(site["fn"].support)
    return onto(torch.rand(onto.inverse_shape(site["fn"].shape())))


def by_potential(model):
    """The negative of the potential energy that Pyro's NUTS would follow."""
    start, potential, _, _ = initialize_model(model, max_plate_nesting=4, init_strategy=_anywhere)
    shapes = {name: x.shape for name, x in start.items()}
    return _with_gradients(lambda z: -potential(_cut(z, shapes)))


class _AtPoint(poutine.messenger.Messenger):
    """Maps each part of z onto the support that its site has in this run."""

    def __init__(self, parts):
        super().__init__()
        self.parts, self.log_jacobian = parts, 0

    def _pyro_sample(self, msg):
        if (free := self.parts.get(msg["name"])) is not None:
            onto = biject_to(msg["fn"].support)
            msg["value"], msg["is_observed"] = onto(free), True
            self.log_jacobian += onto.log_abs_det_jacobian(free, msg["value"]).sum()


def by_trace(model, plates=2):
    """The same evaluator, with one value for a latent below a discrete one, and moving supports."""
    model = poutine.infer_config(model, lambda site: {"_do_not_trace": False})
    shapes = {
        name: biject_to(site["fn"].support).inverse_shape(site["value"].shape)
        for name, site in poutine.trace(model).get_trace().iter_stochastic_nodes()
        if not (site_is_subsample(site) or site["fn"].has_enumerate_support)
    }

    def log_density(z):
        point = _AtPoint(_cut(z, shapes))
        summed = poutine.enum(config_enumerate(point(model)), first_available_dim=-1 - plates)
        trace = poutine.trace(summed).get_trace()
        sums = any(not site_is_subsample(site) for _, site in trace.iter_stochastic_nodes())
        return TraceEinsumEvaluator(trace, sums, plates).log_prob(trace) + point.log_jacobian

    return _with_gradients(log_density)


def every_state(model):
    """A plain trace for each combination of the discrete latents, of a model with no others."""
    options = {}
    for name, site in poutine.trace(model).get_trace().iter_stochastic_nodes():
        if not site_is_subsample(site):
            fn = site["fn"]
            states = fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)
            each = itertools.product(states, repeat=fn.batch_shape.numel())
            options[name] = [torch.stack(values).view(fn.shape()) for values in each]
    return [
        poutine.trace(poutine.condition(model, dict(zip(options, values, strict=True)))).get_trace()
        for values in itertools.product(*options.values())
    ]
