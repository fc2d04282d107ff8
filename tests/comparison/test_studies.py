import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import special

import ppmodels as pp
from ppmodels.comparison.splits import Split, shrink_training

pytestmark = [
    pytest.mark.usefixtures("small_forests"),
    pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning"),
]

RNG = np.random.default_rng(0)
X = RNG.normal(size=(260, 2))
Y = (RNG.random(260) < special.expit(3 * X[:, 0])).astype(int)
TRAINING, TEST = (X[:60], Y[:60]), (X[60:], Y[60:])
QUICK = {"num_chains": 8, "num_warmup": 60, "num_samples": 16, "progress": False}
BOTH = {"methods": ["map", "committee"], **QUICK}


def held_out_loss(process, method, rows=slice(60)):
    fitted = pp.Classifier(process, method, random_state=0, **QUICK).fit(X[rows], Y[rows])
    return -fitted.log_predictive(*TEST).mean()


def plotted(study, label):
    ax = Figure().subplots()
    assert study.plot(ax) is ax
    (line,) = (line for line in ax.lines if line.get_label() == label)
    return line.get_xydata()


@pytest.mark.long
def test_each_prior_scale_is_fitted_and_judged():
    study = pp.studies.prior_scales(pp.Linear(), *TRAINING, [None, 3, 0.05], test=TEST, **BOTH)
    table = study.to_frame()
    assert table.index.tolist() == [0.05, 3.0, "learnt"]
    assert table["map"][3.0] == pytest.approx(held_out_loss(pp.Linear(prior_scale=3.0), "map"))
    assert table["committee"][0.05] > table["committee"]["learnt"] + 0.1
    np.testing.assert_allclose(table["difference"], table["map"] - table["committee"])
    np.testing.assert_allclose(plotted(study, "map"), np.c_[[0.05, 3], table["map"].iloc[:2]])
    assert "A cheap baseline leads both at 0.05" in str(study)
    assert f"<td>{table['map'][3.0]:.4f}</td>" in study._repr_html_()


@pytest.mark.slow
def test_training_sizes_keep_the_test_rows():
    study = pp.studies.training_sizes(pp.Linear(), *TRAINING, test=TEST, **BOTH)
    table, (smallest,) = study.to_frame(), study.comparisons[0].splits
    assert table.index.tolist() == [15, 30, 60]
    assert (len(smallest.training), smallest.test.tolist()) == (15, list(range(60, 260)))
    expected = held_out_loss(pp.Linear(), "committee", smallest.training)
    assert table["committee"][15] == pytest.approx(expected)
    np.testing.assert_allclose(plotted(study, "committee"), table["committee"].reset_index())


def test_smaller_training_sets_are_nested_stratified_and_keep_every_class(seed):
    strata, split = (
        np.repeat([0, 1, 2, 0], [60, 29, 1, 10]),
        Split(np.arange(90), np.arange(90, 100)),
    )
    few, more = (shrink_training(split, strata, size, seed).training for size in (3, 31))
    assert set(few) < set(more) < set(split.training)
    assert np.bincount(strata[few]).tolist() == [1, 1, 1]
    assert np.bincount(strata[more]).tolist() == [20, 10, 1]


@pytest.mark.slow
def test_committee_sizes_run_from_the_mean_member_to_the_whole_committee():
    study = pp.studies.committee_sizes(pp.Linear(), *TRAINING, [1, 8, 10**6], folds=2, **BOTH)
    table, (result,) = study.to_frame(), study.comparisons
    committee, alone = result.methods["committee"], []
    for fitted, (_, test) in zip(committee._estimators, result.splits, strict=True):
        q = fitted.votes(result.X.iloc[test], soft=True)
        alone.append(-np.log(q[:, np.arange(len(test)), Y[test]]))
    alone = np.concatenate(alone, axis=1)
    assert table.index.tolist() == [1, 8, 128]
    error = table["spread"][1] / np.sqrt(64)
    assert table["committee"][1] == pytest.approx(alone.mean(), abs=4 * error)
    assert table["spread"][1] > table["spread"][8] > 1e-9 > table["spread"][128]
    assert table["committee"][128] == pytest.approx(committee.log_loss)
    assert table["standard_error"][128] == pytest.approx(result.verdict.standard_error)
    assert plotted(study, "committee")[:, 0].tolist() == [1, 8, 128]


@pytest.mark.parametrize(
    ("study", "arguments", "message"),
    [
        ("prior_scales", {"process": pp.Perceptron()}, "no prior_scale"),
        ("prior_scales", {"scales": [1, -1]}, "positive"),
        ("prior_scales", {"scales": 3}, "at least one value"),
        ("training_sizes", {"sizes": [10, 49]}, "only 48 training rows"),
        ("training_sizes", {"sizes": [0.5]}, "whole number of at least 2"),
        ("committee_sizes", {"sizes": [0]}, "at least 1"),
        ("committee_sizes", {"methods": ["committee"]}, "both 'map' and 'committee'"),
    ],
)
def test_bad_input_is_named(study, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(pp.studies, study)(X=X[:60], y=Y[:60], **{"process": pp.Linear(), **arguments})
