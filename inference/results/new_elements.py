"""Latent values that a fit has not seen, such as a new group's effect, drawn from the model."""

from collections.abc import Collection

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import MultivariateNormal
from torch.nn.functional import pad

from ..errors import warn
from ..model.draws import draw
from ..model.joint import LogJoint
from ..model.sites import Site, is_counted, is_data, is_deterministic, is_enumerated, unwrapped

Names = str | Collection[str]


class Renewal:
    """The sites that `new` and `redraw` name. A plate stands for all the latent sites in it."""

    def __init__(self, fitted: LogJoint, new: Names = (), redraw: Names = ()) -> None:
        self.fitted, self.new, self.redraw = fitted, _listed(new), _listed(redraw)
        if both := [name for name in self.new if name in self.redraw]:
            raise ValueError(f"{both[0]!r} is in both `new` and `redraw`. Choose one.")
        self._stands_for = {name: self._latents_of(name) for name in (*self.new, *self.redraw)}
        self.drawn: set[str] = set()  # the sites that have had something drawn
        self._met: set[str] = set()
        self._of_use: set[str] = set()

    def names(self, site: Site) -> list[str]:
        """Those of the user's names that cover the site."""
        own = {site["name"], *(frame.name for frame in site["cond_indep_stack"])}
        return [name for name, meant in self._stands_for.items() if meant & own]

    def renew(self, site: Site, given: dict[str, Tensor]) -> None:
        """Put the site's value at the new inputs into `given`."""
        name, fn = site["name"], site["fn"]
        if not (names := self.names(site)):
            return
        self._met.update(names)
        if name not in given or any(k in self.redraw for k in names):
            given[name] = drawn_from_prior(site)
        elif (old := self.fitted.sites[name]["fn"].shape()).numel() != fn.shape().numel():
            given[name] = _grown(site, given[name].reshape(old))
        else:
            return
        if name in self.fitted.latents:
            check_proper(self.fitted.sites[name])
        self.drawn.add(name)
        self._of_use.update(names)

    def check(self) -> None:
        """After a run of the model: every name should have had an effect."""
        for name in self._stands_for:
            if name not in self._met:
                latents = [k for k, site in self.fitted.sites.items() if is_enumerated(site)]
                raise ValueError(
                    f"The model has no latent site {name!r}, and no plate of that name around one. "
                    f"Its latent sites are {[*self.fitted.latents, *latents]}."
                )
            if name not in self._of_use:
                warn(
                    f"{name!r} has not grown at these inputs, so it keeps all its fitted values. "
                    f"If they belong to other units, pass redraw=[{name!r}] in place of `new`."
                )

    def _latents_of(self, name: str) -> set[str]:
        """A reparameterised site is deterministic, and grows because its parents do."""
        site = self.fitted.sites.get(name)
        if site is None or not is_deterministic(site):
            return {name}
        parents = {k for k in self.fitted.parents()[name] if not is_data(self.fitted.sites[k])}
        if name in self.redraw:
            raise ValueError(
                f"The site {name!r} is deterministic. In `redraw`, name its plate, or those of its "
                f"parents {sorted(parents)} that are to be drawn afresh."
            )
        return {name, *parents}


class Renewing(Messenger):
    """Goes right around the model, so that other handlers find the new values in `given`."""

    def __init__(self, renewal: Renewal, given: dict[str, Tensor]) -> None:
        super().__init__()
        self.renewal, self.given = renewal, given

    def _pyro_sample(self, msg: Site) -> None:
        fitted = self.renewal.fitted.sites.get(msg["name"])
        is_observation = msg["infer"].get("was_observed") or (fitted and is_data(fitted))
        if msg["value"] is None and not (
            is_observation or site_is_subsample(msg) or is_deterministic(msg)
        ):
            self.renewal.renew(msg, self.given)


def drawn_from_prior(site: Site) -> Tensor:
    try:
        return draw(site["fn"])
    except (NotImplementedError, AssertionError) as error:  # as an HMM with no `duration` does
        raise ValueError(
            f"The site {site['name']!r} cannot be drawn: it is improper, or has no sampler."
        ) from error


def check_proper(site: Site) -> None:
    if not is_counted(site).any():
        raise ValueError(f"The site {site['name']!r} cannot be drawn: its mask makes it improper.")


def shrunk(name: str, old: torch.Size, shape: torch.Size) -> ValueError:
    return ValueError(
        f"The site {name!r} had shape {tuple(old)}, and has {tuple(shape)} at these inputs. For "
        "groups that were fitted, let it keep its fitted size, even if some have no rows here. For "
        f"other groups or rows altogether, pass redraw=[{name!r}], which uses none of the old."
    )


def _listed(names: Names) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names or ())
    if not all(isinstance(name, str) for name in listed):
        raise ValueError(f"`new` and `redraw` take names of sites or plates, not {names!r}.")
    return listed


def _grown(site: Site, old: Tensor) -> Tensor:
    """The old elements first, and the others drawn given them."""
    name, shape, base = site["name"], site["fn"].shape(), unwrapped(site["fn"])
    old = old.reshape((1,) * (len(shape) - old.ndim) + old.shape)
    if old.ndim != len(shape) or any(a > b for a, b in zip(old.shape, shape, strict=True)):
        raise shrunk(name, old.shape, shape)
    widths = [n for a, b in zip(old.shape[::-1], shape[::-1], strict=True) for n in (0, b - a)]
    is_old, padded = pad(torch.ones(old.shape, dtype=torch.bool), widths), pad(old, widths)
    if not any(widths[: 2 * len(base.event_shape)]):  # the new elements are independent of the old
        fresh = drawn_from_prior(site)
    elif isinstance(base, MultivariateNormal) and not any(widths[2:]):
        root = base.scale_tril
        white = torch.linalg.solve_triangular(root, (padded - base.loc)[..., None], upper=False)
        white = torch.where(is_old, white[..., 0], torch.randn(shape, dtype=old.dtype))
        fresh = base.loc + (root @ white[..., None])[..., 0]
    else:
        raise ValueError(
            f"The elements of the site {name!r}, a {type(base).__name__}, depend on each other, so "
            "new ones cannot be drawn given the old. Write it in terms of independent latents."
        )
    return torch.where(is_old, padded.to(fresh.dtype), fresh)
