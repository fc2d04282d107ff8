"""Pyro's `MCMC`, `NUTS` and `HMC`, with their own arguments, as a thin layer over `sample`."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import init_to_uniform
from pyro.infer.mcmc import util
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from .model.init_values import InitValues, Strategy
from .model.joint import LogJoint
from .model.sites import Site
from .model.starts import check_names, given_value
from .options import check_count
from .results.posterior import Posterior
from .sample import sample
from .samplers.base import Sampler
from .samplers.nuts import Nuts
from .samplers.tuned_hmc import TunedHmc

Values = dict[str, Tensor]
Transforms = Mapping[str, Transform]


class _Kernel:
    """A model or a potential, and the sampler for it."""

    def __init__(
        self,
        sampler: Sampler,
        model: Callable[..., Any] | None,
        potential_fn: Callable[[Values], Tensor] | None,
        transforms: Transforms | None,
        jit_options: Mapping[str, Any] | None,
        init_strategy: Strategy,
    ) -> None:
        if (model is None) == (potential_fn is None):
            raise ValueError("Give either `model` or `potential_fn`, and not both.")
        if not callable(potential_fn if model is None else model):
            raise TypeError("The model or potential_fn must be callable.")
        if jit_options:
            raise ValueError(
                "jit_options cannot be honoured: the model is compiled, but not by torch.jit."
            )
        if not callable(init_strategy):
            raise ValueError(f"init_strategy must be one of Pyro's, not {init_strategy!r}.")
        self.model, self.potential_fn, self.transforms = model, potential_fn, transforms
        self._sampler, self._init_strategy = sampler, init_strategy
        self._check_transforms(transforms)

    def _check_transforms(self, transforms: Transforms | None) -> None:
        if transforms and self.model is not None:
            raise ValueError(
                "transforms cannot be honoured with a model, whose sites are mapped from their own "
                "supports. Leave it out, or change coordinates with poutine.reparam."
            )


class NUTS(_Kernel):
    """The No-U-Turn sampler for `MCMC`, with the arguments of `pyro.infer.NUTS`.

    The model is always compiled and its plates are counted, so `jit_compile`, `ignore_jit_warnings`
    and `max_plate_nesting` change nothing. An argument that cannot be honoured is an error.

    Example:
        mcmc = pp.MCMC(pp.NUTS(model, target_accept_prob=0.9), num_samples=500)
    """

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[[Values], Tensor] | None = None,
        step_size: float = 1,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        full_mass: bool = False,
        use_multinomial_sampling: bool = True,
        transforms: Transforms | None = None,
        max_plate_nesting: int | None = None,
        jit_compile: bool = False,
        jit_options: Mapping[str, Any] | None = None,
        ignore_jit_warnings: bool = False,
        target_accept_prob: float = 0.8,
        max_tree_depth: int = 10,
        init_strategy: Strategy = init_to_uniform,
    ) -> None:
        if not use_multinomial_sampling:
            raise ValueError(
                "use_multinomial_sampling=False cannot be honoured: there is no slice sampler. "
                "Leave it out; the posterior is the same."
            )
        sampler = Nuts(
            target_accept_prob,
            max_tree_depth,
            _whole_or_diagonal(full_mass),
            # As in Pyro, the default is only a reason to search for a first step size.
            step_size=None if adapt_step_size and step_size == 1 else float(step_size),
            adapt_step_size=bool(adapt_step_size),
            adapt_mass_matrix=bool(adapt_mass_matrix),
        )
        super().__init__(sampler, model, potential_fn, transforms, jit_options, init_strategy)


class HMC(_Kernel):
    """Hamiltonian Monte Carlo for `MCMC`, with the arguments of `pyro.infer.HMC`. See `NUTS`.

    If the step size is adapted, trajectories vary in length around the one that is asked for.

    Example:
        mcmc = pp.MCMC(pp.HMC(model, step_size=0.1, num_steps=10), num_samples=500)
    """

    def __init__(
        self,
        model: Callable[..., Any] | None = None,
        potential_fn: Callable[[Values], Tensor] | None = None,
        step_size: float = 1,
        trajectory_length: float | None = None,
        num_steps: int | None = None,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        full_mass: bool = False,
        transforms: Transforms | None = None,
        max_plate_nesting: int | None = None,
        jit_compile: bool = False,
        jit_options: Mapping[str, Any] | None = None,
        ignore_jit_warnings: bool = False,
        target_accept_prob: float = 0.8,
        init_strategy: Strategy = init_to_uniform,
        *,
        min_stepsize: float = 1e-10,
        max_stepsize: float = 1e10,
    ) -> None:
        if num_steps is not None:
            check_count("num_steps", num_steps, 1)
        if trajectory_length is None:  # as in Pyro, it goes before `num_steps`
            trajectory_length = 2 * math.pi if num_steps is None else step_size * num_steps
        sampler = TunedHmc(
            float(trajectory_length),
            float(step_size),
            bool(adapt_step_size),
            bool(adapt_mass_matrix),
            _whole_or_diagonal(full_mass),
            target_accept_prob,
            min_stepsize,
            max_stepsize,
        )
        super().__init__(sampler, model, potential_fn, transforms, jit_options, init_strategy)


def _whole_or_diagonal(full_mass: Any) -> bool:
    if full_mass and full_mass is not True and full_mass != 1:
        raise ValueError(
            f"full_mass={full_mass!r} cannot be honoured: the mass matrix has no blocks. Pass True."
        )
    return bool(full_mass)


class MCMC:
    """Runs a `NUTS` or `HMC` kernel, with the arguments and the methods of `pyro.infer.MCMC`.

    As in Pyro, `pyro.set_rng_seed` fixes the draws. The chains run side by side in this process,
    and a value outside its bounds is always rejected, so `mp_context` and `disable_validation`
    change nothing.

    Attributes:
        posterior: After `run`, the `Posterior`, which also predicts, saves and exports.

    Example:
        mcmc = pp.MCMC(pp.NUTS(model), num_samples=500, warmup_steps=200, num_chains=2)
        mcmc.run(x, y)
        pyro.infer.Predictive(model, mcmc.get_samples())(new_x)
    """

    def __init__(
        self,
        kernel: NUTS | HMC,
        num_samples: int,
        warmup_steps: int | None = None,
        initial_params: Mapping[str, Tensor] | None = None,
        num_chains: int = 1,
        hook_fn: None = None,
        mp_context: str | None = None,
        disable_progbar: bool = False,
        disable_validation: bool | None = True,
        transforms: Transforms | None = None,
        save_params: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(kernel, _Kernel):
            kind = f"{type(kernel).__module__}.{type(kernel).__name__}"
            raise TypeError(f"The kernel must be a pp.NUTS or a pp.HMC, not a {kind}.")
        if hook_fn is not None:
            raise ValueError(
                "hook_fn cannot be honoured: the chains run as machine code, which does not call "
                "Python. Read mcmc.posterior.statistics after the run."
            )
        kernel._check_transforms(transforms)
        if kernel.model is None and not initial_params:
            raise ValueError("A potential_fn needs initial_params, which give its shapes.")
        self.kernel, self.num_samples, self.num_chains = kernel, num_samples, num_chains
        self.warmup_steps = num_samples if warmup_steps is None else warmup_steps
        for name, least in {"num_samples": 1, "warmup_steps": 0, "num_chains": 1}.items():
            check_count(name, getattr(self, name), least)
        self.posterior: Posterior | None = None
        self._starts = _by_chain(initial_params or {}, num_chains)
        self._transforms = transforms or kernel.transforms or {}
        self._saved, self._progress = save_params, not disable_progbar
        self._samples: Values = {}

    def run(self, *args: Any, **kwargs: Any) -> None:
        """Sample `model(*args, **kwargs)`. Ctrl-C after the warm-up keeps the draws so far.

        Example:
            mcmc.run(x, y=y)
        """
        model = self.kernel.model
        if model is None:
            model = partial(_of_potential, self.kernel.potential_fn, self._starts[0])
        joint = LogJoint(model, args, kwargs)
        check_names(joint, dict.fromkeys([*(self._saved or ()), *self._transforms]))
        self.posterior = sample(
            model,
            *args,
            model_kwargs=kwargs,
            method=self.kernel._sampler,
            num_chains=self.num_chains,
            num_warmup=self.warmup_steps,
            num_samples=self.num_samples,
            init_values=self._init_values(joint),
            seed=int(torch.randint(2**62, (), device="cpu")),
            progress=self._progress,
        )
        self._args, self._kwargs = args, kwargs  # ArviZ's `from_pyro` reads these
        draws = {name: self.posterior.samples[name] for name in joint.latents}
        dtype = _pyros_dtype(joint, draws, self._starts)
        draws = {
            k: x.to(dtype) for k, x in draws.items() if self._saved is None or k in self._saved
        }
        self._samples = {
            name: self._transforms[name].inv(x) if name in self._transforms else x
            for name, x in draws.items()
        }

    def get_samples(self, num_samples: int | None = None, group_by_chain: bool = False) -> Values:
        """Each latent site's draws, as (draws, ...) or (chain, draw, ...).

        With `num_samples`, so many are picked at random, with replacement.

        Example:
            mcmc.get_samples()["slope"].mean()
        """
        self._finished()
        return dict(util.select_samples(self._samples, num_samples, group_by_chain))

    def summary(self, prob: float = 0.9) -> None:
        """Print Pyro's table of the draws, with intervals that hold `prob`, and the divergences.

        Example:
            mcmc.summary(prob=0.5)
        """
        diverging = self._finished().statistics.get("diverging", torch.zeros(0))
        util.print_summary(self._samples, prob=prob)
        print(f"Number of divergences: {int(diverging.sum())}")

    def diagnostics(self) -> dict[str, Any]:
        """Each site's "n_eff" and "r_hat", and each chain's "divergences" and "acceptance rate".

        Example:
            mcmc.diagnostics()["divergences"]["chain 0"]  # the numbers of those draws
        """
        statistics, found = self._finished().statistics, util.diagnostics(self._samples)
        shape = self.num_chains, 1  # with no continuous latent, no sampler has run
        diverging = statistics.get("diverging", torch.zeros(shape))
        rates = statistics.get("acceptance_rate", torch.ones(shape))
        return found | {
            "divergences": {
                f"chain {k}": x.nonzero()[:, 0].tolist() for k, x in enumerate(diverging)
            },
            "acceptance rate": {f"chain {k}": float(x.mean()) for k, x in enumerate(rates)},
        }

    def _finished(self) -> Posterior:
        if self.posterior is None:
            raise ValueError("There are no draws yet. Call `run` first.")
        return self.posterior

    def _init_values(self, joint: LogJoint) -> InitValues | None:
        if self._starts:
            return [_constrained(joint, params) for params in self._starts]
        strategy = self.kernel._init_strategy
        return None if strategy is init_to_uniform else strategy  # ours, but it tries harder


def _by_chain(params: Mapping[str, Tensor], chains: int) -> list[Values]:
    params = {name: torch.as_tensor(x).detach() for name, x in params.items()}
    if chains == 1 or not params:
        return [params] if params else []
    for name, x in params.items():
        if x.shape[:1] != (chains,):
            raise ValueError(
                f"initial_params[{name!r}] has shape {tuple(x.shape)}, and needs the {chains} "
                "chains on its first axis."
            )
    return [{name: x[chain] for name, x in params.items()} for chain in range(chains)]


def _constrained(joint: LogJoint, params: Values) -> Values:
    """`initial_params` are in Pyro's unconstrained space, which is not always ours."""
    check_names(joint, params)
    values: Values = {}

    def choose(site: Site) -> Tensor:
        if (name := site["name"]) not in params:
            raise ValueError(f"initial_params has no value for the latent site {name!r}.")
        values[name] = given_value(
            joint, site, biject_to(site["fn"].support)(params[name].double())
        )
        return values[name]

    joint.unconstrain(choose)
    return values


def _of_potential(potential_fn: Any, example: Values, *args: Any, **kwargs: Any) -> None:
    """The model whose log density is minus the potential. As in Pyro, arguments are not used."""
    params = {
        name: pyro.sample(name, dist.ImproperUniform(constraints.real, (), x.shape))
        for name, x in example.items()
    }
    with poutine.block():  # it may run a Pyro model of its own
        energy = potential_fn(params)
    pyro.factor("potential energy", -energy)


def _pyros_dtype(joint: LogJoint, draws: Values, starts: list[Values]) -> torch.dtype:
    """That of Pyro's own draws, for the code that follows: the widest among the latents' priors."""
    found = [x.dtype for x in starts[0].values()] if starts else []

    def choose(site: Site) -> Tensor:
        value = draws[site["name"]][0, 0]
        with suppress(NotImplementedError):
            found.append(site["fn"].sample().dtype)
        return value.to(found[-1] if found else torch.get_default_dtype())

    if not found:
        try:
            with joint.context(seed=0, promote=False), torch.no_grad():
                joint.run(choose)
        except RuntimeError:  # it mixes dtypes in a way that only we can run
            return torch.float64
    return reduce(torch.promote_types, found or [torch.get_default_dtype()], torch.float32)
