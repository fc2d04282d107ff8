"""An estimator's posterior: parameters as its process sees them, and data as its user does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ppmodels.estimators.scaling import Scaling
from ppmodels.inference.model.sites import is_data
from ppmodels.inference.networks.row_model import holding
from ppmodels.inference.results.posterior import Posterior
from ppmodels.process.contract import Process


@dataclass(frozen=True)
class Units:
    process: Process
    encode: Callable[[Any], Tensor]  # from the user's X to x
    target: Scaling | None  # None for classes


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
        conditional = holding(self._units.process.conditional, run.fixed)
        return self._drawn(super().predictive, args, {"model": conditional} | options)

    def prior_predictive(self, *args: Any, **options: Any) -> dict[str, Tensor]:
        return self._drawn(super().prior_predictive, args, options)

    def to_arviz(self) -> Any:
        result = super().to_arviz()
        if self._run is not None and (target := self._units.target) is not None:
            name, observed = self._target_site()
            result["observed_data"][name].values = target.restore(observed).numpy()
            pointwise = result["log_likelihood"][name]
            pointwise.values = pointwise.values - float(target.scale.log().sum())
        return result

    def _drawn(
        self, simulate: Callable[..., dict[str, Tensor]], args: tuple[Any, ...], options: Any
    ) -> dict[str, Tensor]:
        joint = self._require_run("simulate").joint
        if len(args) > 1:
            raise ValueError("An estimator's posterior takes X alone, as its predict does.")
        x = self._units.encode(*args) if args else joint.args[0]
        drawn = simulate(x, **{"model_kwargs": joint.kwargs} | options)
        name, target = self._target_site()[0], self._units.target
        return drawn if target is None else drawn | {name: target.restore(drawn[name])}

    def _target_site(self) -> tuple[str, Tensor]:
        site = next(filter(is_data, self._require_run("export").joint.sites.values()))
        return site["name"], site["value"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_units"}
