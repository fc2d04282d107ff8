"""Masked arrays, polars and Arrow give what pandas gives, wherever a table or a y is taken."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

import ppmodels as pp

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")

RNG = np.random.default_rng(0)
NUMBERS = pd.DataFrame(RNG.normal(size=(30, 2)), columns=["a", "b"])
TABLE = NUMBERS.assign(
    count=pd.array([None, *RNG.integers(5, size=29)], "Int64"),
    code=pd.Categorical(["1", "2", "30"] * 10),
    town=["Oslo", None, "Bern", "Rome", "Oslo"] * 6,
)
LABELS = pd.Series(np.where(NUMBERS["a"] > 0, "p", "q"), name="y")
LIBRARIES = {
    "polars": (pl.from_pandas, pl.from_pandas),
    "lazy polars": (lambda X: pl.from_pandas(X).lazy(), lambda y: pl.from_pandas(y.to_frame())),
    "Arrow": (pa.table, lambda y: pa.chunked_array([y.tolist()])),
    "Arrow batch": (pa.RecordBatch.from_pandas, lambda y: pa.array(y).dictionary_encode()),
    "pandas on Arrow": (lambda X: pa.table(X).to_pandas(types_mapper=pd.ArrowDtype), list),
}


def linear(kind=pp.Classifier):
    return kind(pp.Linear(), "map", num_chains=1, random_state=0, progress=False)


@pytest.fixture(scope="module")
def fitted():
    return linear().fit(TABLE, LABELS)


@pytest.mark.long
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_fit_and_its_predictions(library, fitted):
    X, y = (
        convert(data) for convert, data in zip(LIBRARIES[library], (TABLE, LABELS), strict=True)
    )
    other, expected = linear().fit(X, y), fitted.log_predictive(TABLE, LABELS)
    assert other.input_names_ == fitted.input_names_
    assert "code=30" in other.input_names_
    np.testing.assert_array_equal(other.log_predictive(X, y), expected)
    backwards = LIBRARIES[library][0](TABLE.iloc[:, ::-1])
    np.testing.assert_array_equal(fitted.log_predictive(backwards, y), expected)


@pytest.mark.slow
def test_a_comparison_a_plot_and_version_spaces(fitted, small_forests):
    def results(table, column):
        X, y = table(TABLE), column(LABELS)
        comparison = pp.compare(pp.Linear(), X, y, test=(X, y), methods=["map"], progress=False)
        ax = pp.plots.boundary(fitted, X, y, features=["a", "b"], ax=Figure().add_subplot())
        space = pp.version_space(table(NUMBERS), y, 5, progress=False)
        concepts = pp.candidate_elimination(table(TABLE[["code"]]), column(TABLE["code"] == "2"))
        return (
            comparison.methods["map"].log_loss,
            (ax.get_xlabel(), ax.get_xlim()),
            space.votes(table(NUMBERS / 2 + 1)).tolist(),
            concepts.specific,
        )

    expected = results(pd.DataFrame, pd.Series)
    assert results(*LIBRARIES["Arrow"]) == results(*LIBRARIES["polars"]) == expected


@pytest.mark.long
def test_masked_cells_are_missing_values():
    masked = np.ma.masked_equal(np.where(np.eye(30, 2), -9999, NUMBERS), -9999)
    y, filled = NUMBERS["a"], masked.filled(np.nan)
    regressor = linear(pp.Regressor).fit(masked, y)
    expected = linear(pp.Regressor).fit(filled, y).predict(filled)
    for X in (masked, list(masked)):
        np.testing.assert_array_equal(regressor.predict(X), expected)
    for call in (
        lambda: regressor.fit(NUMBERS, masked[:, 0]),
        lambda: pp.compare(pp.Linear(), NUMBERS, masked[:, 0]),
        lambda: pp.version_space(masked, LABELS),
        lambda: pp.Network().prepare(masked),
        lambda: pp.HMM().prepare([masked]),
    ):
        with pytest.raises(ValueError, match=r"NaN|missing"):
            call()


@pytest.mark.long
def test_composed_and_decomposed_labels_are_one_class():
    labels = np.where(LABELS == "p", ["é", "e\u0301"] * 15, "e")
    classifier = linear().fit(NUMBERS, labels)
    assert len(classifier.classes_) == 2
    assert np.exp(classifier.log_predictive(NUMBERS, labels)).mean() > 0.7
