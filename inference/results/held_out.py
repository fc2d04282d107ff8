"""The log likelihood of other data, at each draw of a fit."""

from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..errors import warn
from ..model.checks import check_shapes
from ..model.joint import LogJoint
from ..model.sites import Site, is_enumerated
from .pointwise import Pointwise
from .predictive import AtInputs, Values, stream, traced_with


def log_likelihood(inputs: AtInputs, z: Tensor, seed: int) -> Values:
    """Of each observation, for each row of z."""
    z = z.double()
    joint = inputs.fitted if inputs.is_as_fitted else _HeldOut(inputs, z[0])
    with joint.context(seed=0):
        pointwise = Pointwise(joint, z[0], takes_total=True)
    if not (arrays := pointwise(z, stream(seed))):
        raise ValueError(
            " ".join(pointwise.caveats) or "The model observes nothing at these inputs."
        )
    for caveat in pointwise.caveats:
        warn(caveat)
    return arrays


class _HeldOut(LogJoint):
    """The model on the other data, as a function of the fit's z.

    Its latents are set by value, since a support, and so the meaning of z, may depend on the data.
    """

    def __init__(self, inputs: AtInputs, example: Tensor) -> None:
        self._inputs, twin = inputs, inputs.twin
        with twin.context(seed=0):
            self._known = _Known(self._values(example))
            inputs.check()
            super().__init__(self._known(twin.model), twin.args, twin.kwargs)
        check_shapes(self)
        unnamed = [k for k in inputs.summed if k in self._known.met]
        unnamed = [k for k in unnamed if not inputs.renewal.names(inputs.summed[k])]
        if unnamed and inputs.has_new_values():
            warn(
                f"The summed-out site {unnamed[0]!r} was given its posterior values. That is "
                "right only if these data are of the same units. For others, name it in `redraw`."
            )

    def run_at(self, z: Tensor, *, enumerated: bool = False) -> Trace:
        values = self._known.values = self._values(z)

        def choose(site: Site) -> Tensor:
            return values[site["name"]].reshape(self.sites[site["name"]]["value"].shape)

        return self.run(choose, enumerated=enumerated and self.enumerates)

    def _values(self, z: Tensor) -> Values:
        """A discrete latent that is wholly new is left out, and so is summed out exactly."""
        inputs = self._inputs
        kept = set(given := inputs.latents(z))
        with inputs.twin.context():
            sites = traced_with(inputs.twin, given, inputs.renewal, _missing)
        return {k: x for k, x in given.items() if k in kept or not is_enumerated(sites[k])}


def _missing(site: Site) -> Tensor:
    raise ValueError(
        f"The site {site['name']!r} has no draws, and is not observed at these inputs. Pass its "
        "data as you did for the fit or, if it is a latent, name it in `new`."
    )


class _Known(Messenger):
    """Gives discrete latents their values, and hides them, so that they are not summed out."""

    def __init__(self, values: Values) -> None:
        super().__init__()
        self.values = values
        self.met: set[str] = set()

    def _pyro_sample(self, msg: Site) -> None:
        name, fn = msg["name"], msg["fn"]
        if msg["value"] is None and name in self.values and fn.has_enumerate_support:
            msg["value"], msg["stop"] = self.values[name].reshape(fn.shape()), True
            self.met.add(name)
