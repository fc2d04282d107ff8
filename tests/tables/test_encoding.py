"""Tables as people have them, on their way into an estimator. Nothing here is fitted."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import DataConversionWarning

import ppmodels as pp
from ppmodels.estimators.encoding import encode, learn_encoding
from ppmodels.tables.column_kinds import settle_columns
from ppmodels.tables.doubts import note_leaks
from ppmodels.tables.inputs import check_table, encode_fold
from ppmodels.tables.targets import checked_target

quiet = pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
silent = pytest.mark.filterwarnings("error")

TABLE = pd.DataFrame(
    {
        "size": [1.0, np.nan, 2.0, 9.0],
        "colour": ["red", "blue", "green", "red"],
        "side": pd.Categorical(["left", "right", "left", "left"]),
        "ripe": [True, False, False, False],
    }
)


def encoder(X, process=None):
    """The encoding learnt from X, and the function that applies it at prediction."""
    estimator = pp.Classifier()
    estimator.process_ = process or pp.Network()
    estimator._encoding = learn_encoding(estimator.process_, X)
    encode(estimator, X, reset=True)
    return SimpleNamespace(
        learnt=estimator._encoding, x=lambda X: encode(estimator, X, reset=False).numpy()
    )


def test_numbers_are_imputed_and_categories_are_indicators_two_apart():
    with pytest.warns(DataConversionWarning, match=r"Missing values in 'size' \(1\) were imputed"):
        encoding = encoder(TABLE)
    size = np.array([1.0, 2, 2, 9])
    indicators = {
        "size is missing": [0, 1, 0, 0],
        "colour=blue": [0, 1, 0, 0],
        "colour=green": [0, 0, 1, 0],
        "colour=red": [1, 0, 0, 1],
        "side=right": [0, 1, 0, 0],
        "ripe": [1, 0, 0, 0],
    }
    expected = [(size - size.mean()) / size.std()]
    expected += [2 * (np.array(ones) - np.mean(ones)) for ones in indicators.values()]
    np.testing.assert_allclose(encoding.x(TABLE), np.transpose(expected), atol=1e-15)
    assert encoding.learnt.input_names == ["size", *indicators]
    assert encoding.learnt.input_columns == ["size"] * 2 + ["colour"] * 3 + ["side", "ripe"]


@pytest.mark.parametrize(("rows", "missing", "inputs"), [(100, 4, 1), (100, 5, 2), (20, 2, 2)])
def test_stray_missing_values_are_imputed_but_not_marked(rows, missing, inputs):
    X = pd.DataFrame({"size": np.r_[[np.nan] * missing, np.sqrt(np.arange(rows - missing))]})
    with pytest.warns(DataConversionWarning, match="were imputed") as heard:
        assert encoder(X).learnt.sizes.inputs == inputs
    assert len(heard) == 1


@silent
def test_a_rare_category_is_no_outlier():
    X = pd.DataFrame({"kind": ["a", "b"] * 500 + ["c"], "flag": [0] * 1000 + [7]})
    assert np.abs(encoder(X).x(X)).max() < 2


@quiet
def test_columns_are_found_by_name_and_arrays_by_position():
    encoding = encoder(TABLE.assign(day=pd.date_range("2020-01-01", periods=4)))
    x = encoding.x(TABLE)
    np.testing.assert_array_equal(encoding.x(TABLE.iloc[:, ::-1].assign(label=0)), x)
    with pytest.raises(ValueError, match="lack the columns 'side'"):
        encoding.x(TABLE.drop(columns="side"))
    for cells in (TABLE.to_numpy(), TABLE.to_numpy().tolist()):
        np.testing.assert_array_equal(encoder(cells).x(cells), x)
    numbered = pd.DataFrame([[1.0, 5.0], [2.0, 3.0], [4.0, 4.0]])
    encoding = encoder(numbered)
    np.testing.assert_array_equal(encoding.x(numbered[[1, 0]]), encoding.x(numbered))


@pytest.mark.long
@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, "NA", "?", " "])
@quiet
def test_every_spelling_of_a_missing_value_and_every_dtype_reads_alike(missing):
    other = TABLE.assign(
        size=pd.Series([1, missing, " 2", "9e0"], dtype=object),
        colour=["red", "blue", "green", "red "],
        ripe=["TRUE", "false", "False", "false"],
    )
    expected = encoder(TABLE).x(TABLE)
    for table in (other, TABLE.convert_dtypes()):
        np.testing.assert_array_equal(encoder(table).x(table), expected)
        np.testing.assert_array_equal(encoder(TABLE).x(table), expected)


def test_what_training_did_not_show_is_taken_as_typical_with_a_warning():
    table = TABLE.fillna({"size": 3.0})
    encoding = encoder(table)
    with pytest.warns(DataConversionWarning, match="not seen in training.*('pink'|'top')"):
        x = encoding.x(table.assign(colour="pink", side="top"))
    np.testing.assert_allclose(x[:, 1:5], 0, atol=1e-15)
    with pytest.warns(DataConversionWarning, match="imputed by its median in training"):
        x = encoding.x(table.assign(size=np.nan))
    np.testing.assert_array_equal(x, encoding.x(table.assign(size=2.0)))


@quiet
def test_categories_keep_their_meaning_whatever_their_later_dtype():
    table = pd.DataFrame({"code": pd.Categorical([1, 2, 3, None])})
    encoding = encoder(table)
    for later in ([1.0, 2.0, 3.0, np.nan], ["1", "2", "3", "NA"]):
        np.testing.assert_array_equal(encoding.x(pd.DataFrame({"code": later})), encoding.x(table))
    exact = pd.DataFrame({"code": pd.Categorical(["01", "1", "NA", "Aa", "aa"])})
    assert len(np.unique(encoder(exact).x(exact.astype(str)), axis=0)) == 5


def test_categories_past_the_commonest_share_one_input():
    names = [f"shop {i}a" for i in range(100)]
    table = pd.DataFrame({"shop": names * 3 + names[:64]})
    with pytest.warns(DataConversionWarning, match="more than 64 categories"):
        x = encoder(table).x(table)
    assert x.shape[1] == 65
    assert len(np.unique(x[64:100], axis=0)) == 1


def test_counts_stay_whole_and_a_process_may_prepare_its_own_inputs():
    class Lengths(pp.Network):
        def prepare(self, X):
            return torch.tensor([[float(len(word))] for word in X])

    assert encoder(["a", "abc"], Lengths()).x(["ab", "abcd"]).tolist() == [[0], [2]]
    counts = np.array([[1.0], [2.0], [np.nan]])
    with pytest.warns(DataConversionWarning):
        x = encoder(counts, pp.Perceptron(fit_intercept=False)).x(counts)
    assert x.tolist() == [[1], [2], [1]]


def test_a_process_in_its_own_units_gets_each_column_of_numbers_in_its_place():
    class Own(pp.Network):
        standardise_inputs = False

    table = pd.DataFrame({"Unnamed: 0": [3, 0, 1, 2, 5, 4], "none": np.nan, "same": 7})
    table = table.assign(u=[np.nan] * 3 + [1, 2, 3], side=list("ab") * 3)
    with pytest.warns(DataConversionWarning) as told:
        x = encoder(table, Own()).x(table)
    assert x[:2].tolist() == [[3, 0, 7, 2, 0], [0, 0, 7, 2, 1]]
    assert any("'Unnamed: 0' was taken as numbers" in str(w.message) for w in told)
    assert list(check_table(table, None, by_position=True)[0]) == list(table)


DAYS = pd.date_range("2021-03-01", periods=4).repeat(10)
REMARKS = ["Nest was never seen with a full clutch."] * 30 + ["No blood was taken today."] * 7


@pytest.mark.parametrize(
    ("column", "holds"),
    [
        ([f"P{i}" for i in range(40)], "identifiers"),
        (DAYS, "dates or times"),
        (DAYS.date, "dates or times"),
        *[
            (DAYS.strftime(form), "dates or times")
            for form in ("%Y-%m-%d", "%d/%m/%y", "%d.%m.%Y %H:%M", "%b %d, %Y", "%d-%b-%y", "%H:%d")
        ],
        ([*REMARKS, "It rained all day long.", "The bird left early.", "Lost"], "free text"),
        *[
            (DAYS.strftime(form), "dates or times")
            for form in (
                "%d-%b",
                "%d %b",
                "%B %d",
                "%a %b %d %H:%M:%S %Y",
                "%Y-%b-%d",
                "%Y-W%d",
                "%d/%m",
            )
        ],
        (["same"] * 40, "one value"),
        ([np.nan] * 40, "no values"),
    ],
)
def test_columns_that_are_not_categories_are_dropped_with_a_warning(column, holds):
    table = pd.DataFrame({"u": np.arange(40.0) / 2, "v": column})
    with pytest.warns(DataConversionWarning, match=f"Dropped column 'v', which holds {holds}\\."):
        assert encoder(table).learnt.input_names == ["u"]


@pytest.mark.parametrize(
    "levels",
    [
        ["0-2", "3-5", "10-14", "40-49"],
        ["May", "June", "July", "None"],
        ["+", "-", "Na", "K"],
        ["1 deck", "2 decks", "3 markers", "95 octane"],
        ["I agree with this", "I do not agree with this", "I have no view on it", "No"],
    ],
)
@silent
def test_ordinary_categories_are_kept_without_remark(levels):
    assert len(encoder(pd.DataFrame({"v": levels * 10})).learnt.input_names) == 4


def test_repeated_identifiers_are_dropped_or_pointed_out():
    codes = np.repeat(range(20), 3)
    names = [f"P{code:03}" for code in codes]
    with pytest.warns(DataConversionWarning) as caught:
        table = pd.DataFrame({"patient_id": names, "patient": names, "ward_id": codes})
        assert set(encoder(table).learnt.input_columns) == {"patient", "ward_id"}
    for name, warning in zip(table, caught, strict=True):
        assert f"{name!r}" in str(warning.message)
        assert "identifier" in str(warning.message)


@silent
def test_a_saved_index_is_dropped_and_other_row_counters_are_pointed_out(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"Unnamed: 0": rng.permutation(90)[:30], "u": rng.normal(size=30)})
    with pytest.warns(DataConversionWarning, match="'Unnamed: 0', which holds a saved index"):
        assert encoder(table).learnt.input_names == ["u"]
    with pytest.warns(DataConversionWarning, match="'case' counts the rows"):
        assert encoder(table[["u"]].assign(case=range(30))).learnt.input_names == ["u", "case"]
    assert encoder(table[["u"]].assign(index=table["u"])).learnt.input_names == ["u", "index"]
    assert encoder(pd.DataFrame({"index": range(30)})).learnt.input_names == ["index"]
    assert encoder(np.column_stack([range(30), table["u"]])).learnt.input_names == ["0", "1"]


@silent
def test_a_category_that_is_a_number_is_found_by_its_value():
    table = pd.DataFrame({"dose": pd.Categorical([1.5, 2.0, 10])})
    encoding, later = encoder(table), pd.DataFrame({"dose": ["1,50", "2.0", "1e1"]})
    with pytest.warns(DataConversionWarning, match="'1,50' was not seen.*taken for '1.5'"):
        np.testing.assert_array_equal(encoding.x(later), encoding.x(table))
    with pytest.warns(DataConversionWarning, match="not seen in training"):
        encoder(pd.DataFrame({"dose": pd.Categorical(["01", "1"])})).x(later.assign(dose="1.0"))


@pytest.mark.parametrize(("dtype", "kind"), [("Int64", "i"), ("boolean", "b"), ("bool", "b")])
def test_nullable_labels_keep_their_type(dtype, kind):
    y = pd.Series([1, 0, 1]).astype(dtype)
    for given in (y, y.array, y.to_frame(), y.astype("category")):
        assert checked_target(given, 3, "A test", vectors=True).dtype.kind == kind


def test_a_mistyped_number_is_an_error_but_a_recurring_level_is_a_note():
    with pytest.raises(ValueError, match=r"Column 'v', row 2: '3.O' is text among numbers"):
        settle_columns(pd.DataFrame({"v": ["1", "2", "3.O", "2"] + ["1"] * 9}))
    settled = settle_columns(pd.DataFrame({"v": ["1", "2", "3+"] * 5}))
    assert list(settled.table["v"].cat.categories) == ["1", "2", "3+"]
    assert "mixes numbers with text such as '3+'" in settled.notes[0]
    with pytest.raises(ValueError, match="row 1: 'big' is not a number, unlike"):
        encoder(TABLE[["ripe"]]).x(pd.DataFrame({"ripe": [1, "big"]}))


@quiet
def test_categories_that_differ_stay_different_and_an_accent_has_one_spelling():
    table = pd.DataFrame({"g": ["AA", "Aa", "aa"] * 2, "v": ["é", "e\u0301", "e"] * 2})
    with pytest.warns(DataConversionWarning, match="'AA', 'Aa', 'aa' were taken as different"):
        encoding = encoder(table.assign(k=["1.1", "1.10"] * 3))
    assert encoding.learnt.input_names == ["g=AA", "g=Aa", "g=aa", "v=é", "k=1.10"]


@quiet
@pytest.mark.parametrize(
    "form",
    [
        *("{} mm", "{}kg/m2", "{} °C", "€{}", "{:,.1f}", "{} µg", "{} sq ft", "{} sq. ft."),
        *('{}"', "{} kg CO2", "{} km per hour", "USD {}", "R$ {}", "{}k"),
    ],
)
def test_amounts_with_a_unit_are_numbers(form):
    plain = pd.DataFrame({"v": np.random.default_rng(0).uniform(1, 2000, 40).round(1)})
    written = plain.map(form.format)
    encoding = encoder(written)
    for table in (written, plain):
        np.testing.assert_array_equal(encoding.x(table), encoder(plain).x(plain))
    with pytest.raises(ValueError, match=r"Write them all in one unit|is not a number"):
        encoding.x(plain.map("{} cm".format))


@quiet
def test_plural_units_trailing_signs_and_varied_dates():
    days = pd.date_range("2021-03-01", periods=20)
    table = pd.DataFrame({"age": ["1 year", *(f"{n} years" for n in range(2, 21))]})
    table = table.assign(debt=[f"{n}-" for n in range(1, 21)])
    table = table.assign(day=days.strftime("%d/%m/%Y"), short=days.strftime("%d %b"))
    x = encoder(table).x(table)
    np.testing.assert_allclose(x, (np.arange(20) - 9.5)[:, None] / np.arange(20).std() * [1, -1])


@pytest.mark.parametrize(
    "forms",
    [["{} mm", "{} cm"], ["about {}.5"], ["<{}"], ["{} ft 3 in"], ["{},000"], ["{}k", "{}k", "{}"]],
)
def test_amounts_that_cannot_be_read_are_refused_and_not_dropped(forms):
    cells = [forms[n % len(forms)].format(n + 1) for n in range(40)]
    with pytest.raises(ValueError, match="Column 'v', row"):
        encoder(pd.DataFrame({"u": np.arange(40) / 2, "v": cells}))


@pytest.mark.parametrize("sentinel", [-200, -1, 999, -999.9, 9999])
def test_a_repeated_sentinel_is_named(sentinel, seed):
    X = np.random.default_rng(seed).uniform(5, 80, (50, 1))
    X[:3] = sentinel
    with pytest.warns(DataConversionWarning, match=f"--missing={sentinel}"):
        encoder(X)


@silent
def test_a_later_column_mostly_outside_its_training_range_is_named(seed):
    grams = pd.DataFrame({"mass": np.random.default_rng(seed).uniform(2700, 6300, 80)})
    encoding = encoder(grams[:40])
    encoding.x(grams[40:])
    encoding.x(pd.DataFrame({"mass": [6400.0]}))
    for rows in (1, 40):
        with pytest.warns(DataConversionWarning, match="'mass' lies mostly outside its range"):
            encoding.x(grams[:rows] / 1000)


def test_a_comparison_settles_its_columns_once_and_encodes_a_fold_from_its_training_rows():
    named = TABLE.assign(day="2020-01-0" + pd.Series(list("1234")))
    table, notes = check_table(named, TABLE.iloc[:2, ::-1].assign(colour=["RED", "pink"]))
    assert table["colour"].tolist() == ["red", "blue", "green", "red", "red", "pink"]
    for note, words in zip(
        notes, ["Dropped column 'day'", "imputed", "'RED'", "'pink'"], strict=True
    ):
        assert words in note
    encoded = encode_fold(table[["size", "colour"]], np.array([0, 2]))
    np.testing.assert_array_equal(encoded[:4], [[1, 1], [1, 0.5], [2, 0], [9, 1]])


def test_only_a_column_that_gives_the_target_away_is_called_a_leak(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=300)
    honest = pd.DataFrame(
        {
            "strong": y + 0.3 * rng.normal(size=300),
            "noise": rng.normal(size=300),
            "mostly zero": np.where(y > 0, 0, rng.normal(size=300)) * (rng.random(300) < 0.7),
            "group": pd.Categorical(rng.integers(100, size=300).astype(str)),
        }
    )
    table = honest.assign(logged=np.exp(-y), named=pd.Categorical(np.where(y > 0, "up", "down")))
    named = [note.split("'")[1] for note in note_leaks(table, y > 0, "classify")]
    assert named == ["logged", "named"]
    assert [note.split("'")[1] for note in note_leaks(table, y, "regress")] == ["logged"]
    assert not note_leaks(honest, np.arange(300) == 7, "classify")
