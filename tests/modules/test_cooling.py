"""A committee is cooled only where that predicts better."""

from functools import partial

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from torch import nn

import ppmodels as pp
from ppmodels.estimators import methods

pytestmark = [
    pytest.mark.usefixtures("own_random_state"),
    pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning"),
]


def fit(module, X, y, **settings):
    return pp.Classifier(pp.Module(module, **settings), random_state=0, progress=False).fit(X, y)


@pytest.mark.long
def test_a_posterior_whose_prior_is_right_stays_exact():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(64, 70))
    y = X @ generator.normal(size=70) + generator.logistic(size=64) > 0
    found = fit(nn.Linear(70, 1), X, y).posterior_.diagnostics
    assert found["temperature"] == 1 and found["gain_from_cooling"] < 0


@pytest.mark.long
def test_near_copies_of_noisy_rows_do_not_pass_for_clean_classes():
    generator = np.random.default_rng(4)
    subjects = generator.normal(size=(40, 10))
    y = subjects[:, 0] + generator.logistic(size=40) > 0
    X = subjects.repeat(4, 0) + 0.2 * generator.normal(size=(160, 10))
    net = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 2))
    found = fit(net, X, y.repeat(4)).posterior_.diagnostics
    assert found["temperature"] == 1 and found["gain_from_cooling"] < 0


def test_only_a_fresh_module_with_the_usual_prior_on_independent_rows_is_tried(monkeypatch):
    def stop(*arguments):
        raise InterruptedError("tried" if arguments[-1] else "not tried")

    def outcome(run, *arguments, **settings):
        with pytest.raises(InterruptedError) as raised:
            run(*arguments, **settings)
        return str(raised.value)

    monkeypatch.setattr(methods, "draw_committee", stop)
    X, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
    net, partly_frozen = nn.Linear(3, 2), nn.Linear(3, 2)
    partly_frozen.bias.requires_grad_(False)
    assert outcome(fit, net, X, y) == "tried"
    assert outcome(fit, partly_frozen, X, y) == "not tried"
    for settings in ({"init": "trained"}, {"centre": "trained"}, {"prior_scale": 1.0}):
        assert outcome(fit, net, X, y, **settings) == "not tried"

    compare = partial(pp.compare, pp.Module(net), X, y, methods=["committee"], progress=False)
    assert outcome(compare) == "tried"
    assert outcome(compare, groups=np.arange(40) // 4) == "not tried"
    assert outcome(compare, time=np.arange(40)) == "not tried"


@pytest.mark.slow
def test_clean_digits_are_cooled_and_say_so(tmp_path):
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, train_size=300, stratify=y, random_state=0)
    net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    cold, exact = fit(net, X, y), fit(net, X, y, tempering=False)
    p = cold.predict_proba(X_test)
    assert log_loss(y_test, p) < 0.9 * log_loss(y_test, exact.predict_proba(X_test))
    assert p == pytest.approx(cold.votes(X_test, soft=True).mean(0))
    assert "temperature" not in exact.posterior_.diagnostics
    assert "cold" not in repr(exact.posterior_)

    (pointwise,) = cold.posterior_.to_arviz()["log_likelihood"].data_vars.values()
    assert np.exp(pointwise.values).mean((0, 1)) == pytest.approx(np.exp(cold.log_predictive(X, y)))

    cold.save(tmp_path / "cold")
    loaded = pp.load(tmp_path / "cold")
    assert loaded.predict_proba(X_test) == pytest.approx(p)
    for posterior in (cold.posterior_, cold.posterior_.extended(8), loaded.posterior_):
        assert posterior.diagnostics["temperature"] == 0.001
        assert "cold, at temperature 0.001" in repr(posterior)

    options = {"methods": ["committee"], "progress": False}
    result = pp.compare(pp.Module(net), X, y, test=(X_test, y_test), **options)
    assert "cold posterior" in " ".join(str(result).split())
    assert "cold posterior" in pp.write_report(result, tmp_path / "report.html").read_text()
