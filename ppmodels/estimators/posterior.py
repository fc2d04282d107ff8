"""An estimator's posterior: parameters as its process sees them, and data as its user does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ppmodels.estimators.target import Target
from ppmodels.inference.model.sites import is_data
from ppmodels.inference.networks.row_model import holding
from ppmodels.inference.networks.rows import row_weights
from ppmodels.inference.results.posterior import Posterior
from ppmodels.process.contract import Process
from ppmodels.process.incomplete import IncompleteModel, is_labelled


@dataclass(frozen=True)
class Units:
    process: Process
    encode: Callable[[Any], Tensor]  # from the user's X to x
    target: Target | None  # None for classes
    places: Tensor | None  # of the user's rows among the fit's, if their order differs


class EstimatorPosterior(Posterior):
    """It takes X as `predict` does, and gives targets and their likelihoods in y's units."""

    _units: Units

    @classmethod
    def of(cls, posterior: Posterior, units: Units) -> "EstimatorPosterior":
        own = cls(posterior.samples, posterior.backend)
        vars(own).update(vars(posterior), _units=units)
        return own

    def predictive(self, *args: Any, **options: Any) -> dict[str, Tensor]:
        run: Any = self._require_run("predict")
        x, process = self._rows(args), self._units.process
        model = IncompleteModel(process, True) if x.isnan().any() else process.conditional
        return self._drawn(super().predictive, x, {"model": holding(model, run.fixed)} | options)

    def prior_predictive(self, *args: Any, **options: Any) -> dict[str, Tensor]:
        return self._drawn(super().prior_predictive, self._rows(args), options)

    def log_likelihood(self, *args: Any, **options: Any) -> dict[str, Tensor]:
        raise ValueError(
            "An estimator scores rows with its own log_predictive(X, y). Each member's log "
            "likelihood of the fitted rows is in posterior_.to_arviz()."
        )

    def to_arviz(self, **labels: Any) -> Any:
        result = super().to_arviz(**labels)
        if self._run is None:
            return result
        if (target := self._units.target) is not None:
            name, c = self._target_site()
            result["observed_data"][name].values = (y := target.restore(c)).numpy()
            log_slope = target.log_slope(y) * row_weights(self._run.joint) * is_labelled(c)
            pointwise = result["log_likelihood"][name]
            pointwise.values = pointwise.values + log_slope.numpy()
        if "gain_from_cooling" in self.diagnostics:  # the fit counted each row 1/T times
            for pointwise in result["log_likelihood"].data_vars.values():
                pointwise.values = pointwise.values * self.diagnostics["temperature"]
        if (places := self._units.places) is not None:
            for group, axis in (("observed_data", 0), ("log_likelihood", 2)):
                for array in result[group].data_vars.values():
                    array.values = array.values.take(places.numpy(), axis)
        return result

    def _document(self) -> dict[str, Any]:
        """The draws alone: its model and units are the estimator's, which has its own `save`."""
        return Posterior._document(self._changed(_run=None))

    def _rows(self, args: tuple[Any, ...]) -> Tensor:
        x, places = self._require_run("simulate").joint.args[0], self._units.places
        if len(args) > 1:
            raise ValueError("An estimator's posterior takes X alone, as its predict does.")
        if args:
            return self._units.encode(*args)
        return x if places is None else x[places]

    def _drawn(
        self, simulate: Callable[..., dict[str, Tensor]], x: Tensor, options: Any
    ) -> dict[str, Tensor]:
        joint = self._require_run("simulate").joint
        drawn = simulate(x, **{"model_kwargs": joint.kwargs} | options)
        name, target = self._target_site()[0], self._units.target
        return drawn if target is None else drawn | {name: target.restore(drawn[name])}

    def _target_site(self) -> tuple[str, Tensor]:
        site = next(filter(is_data, self._require_run("export").joint.sites.values()))
        return site["name"], site["value"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_units"}
