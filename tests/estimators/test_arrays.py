"""A Module takes X of any shape and type, with its values unchanged, in estimators and compare."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import ppmodels as pp

pytestmark = [
    pytest.mark.usefixtures("small_forests", "own_random_state"),
    pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning"),
]
SHORT = {"num_chains": 2, "num_warmup": 30, "num_samples": 4, "progress": False}
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(40, 1, 2, 3), dtype=np.uint8)
LABELS = np.where(IMAGES[:, 0, 0, 0] > 127, "bright", "dark")
TOKENS = RNG.integers(6, size=(60, 3))


def image_net():
    return nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(4, 2))


def token_net():
    return nn.Sequential(nn.Embedding(6, 2), nn.Flatten(), nn.Linear(6, 1))


@pytest.fixture(scope="module")
def fitted():
    return pp.Classifier(pp.Module(image_net()), **SHORT, random_state=0).fit(IMAGES, LABELS)


@pytest.mark.long
def test_a_member_sees_the_values_themselves(fitted):
    member = fitted.to_module(3).double()
    expected = member(torch.tensor(IMAGES).double()).softmax(1).detach().numpy()
    np.testing.assert_allclose(fitted.votes(IMAGES, soft=True)[3], expected, atol=1e-4)


def test_every_way_to_hold_them_predicts_the_same(fitted, tmp_path):
    np.save(tmp_path / "images.npy", IMAGES)
    tensor, expected = torch.tensor(IMAGES), fitted.predict_proba(IMAGES)
    for X in (
        *(IMAGES.astype(kind) for kind in (np.float16, np.float32, ">f8", np.uint16, object)),
        *(tensor, tensor.bfloat16(), tensor.float().requires_grad_(), list(tensor)),
        *(IMAGES.tolist(), list(IMAGES), pd.Series(list(IMAGES)), np.asfortranarray(IMAGES)),
        *(IMAGES[::-1].copy()[::-1], np.load(tmp_path / "images.npy", mmap_mode="r")),
    ):
        np.testing.assert_allclose(fitted.predict_proba(X), expected, 1e-12)
    bits = IMAGES > 99
    np.testing.assert_array_equal(fitted.predict_proba(bits), fitted.predict_proba(1.0 * bits))


def with_cell(value):
    X = IMAGES.astype(float)
    X[7, 0, 1, 2] = value
    return X


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (with_cell(np.nan), r"NaN in row 7, at position \(0, 1, 2\)"),
        (with_cell(np.inf), "infinity in row 7"),
        (np.ma.masked_equal(with_cell(-1), -1), "NaN in row 7"),
        (IMAGES[0], r"shape \(1, 2, 3\), but in training it had \(rows, 1, 2, 3\).*X\[None\]"),
        (IMAGES.transpose(0, 2, 3, 1), "move its axes"),
        (IMAGES[:0], "needs a row"),
        ([IMAGES[0], IMAGES[1, :, :1]], r"row 1 has \(1, 1, 3\)"),
        (IMAGES.astype(str), "real numbers"),
        (sparse.eye(3), "sparse"),
    ],
)
def test_what_is_no_such_array_is_refused(fitted, X, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict(X)


@pytest.mark.long
def test_a_frame_is_numbers_that_are_found_by_name():
    frame = pd.DataFrame({"a": IMAGES[:, 0, 0, 0] / 99, "b": LABELS == "dark", "c": TOKENS[:40, 0]})
    regressor = pp.Regressor(pp.Module(nn.Linear(3, 1)), **SHORT, random_state=0)
    expected = regressor.fit(frame, frame["a"] - 1, np.arange(40) / 20).predict(
        frame.to_numpy(float)
    )
    np.testing.assert_array_equal(regressor.predict(frame[["c", "a", "b"]].assign(d="x")), expected)
    assert regressor.feature_names_in_.tolist() == regressor.input_names_ == ["a", "b", "c"]
    for changed, message in [
        (frame.drop(columns="b"), "lack the columns 'b'"),
        (frame.assign(c="text"), "Column 'c' holds .*get_dummies"),
        (frame.assign(a=frame["a"].mask(frame.index == 4)), "'a', row 4.*missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            regressor.predict(changed)


def test_a_token_out_of_range_is_named_by_its_row_in_a_fit():
    tokens = TOKENS.copy()
    tokens[41, 2] = 6
    with pytest.raises(ValueError, match="from 0 to 5, but row 41 of X has the value 6"):
        pp.Classifier(pp.Module(token_net())).fit(tokens, TOKENS[:, 0] % 2)


def test_plots_along_a_feature_are_refused(fitted):
    ax = Figure().subplots()
    with pytest.raises(ValueError, match=r"Rows of shape \(1, 2, 3\) have no features"):
        pp.plots.boundary(fitted, IMAGES, LABELS, ax=ax)
    assert pp.plots.uncertainty(fitted, torch.tensor(IMAGES), ax=ax).collections


@pytest.mark.slow
def test_scikit_learn_deals_out_the_rows(fitted):
    found = cross_val_predict(fitted, IMAGES, LABELS, cv=2)
    assert (found == LABELS).mean() > 0.7


@pytest.mark.long
def test_a_comparison_of_images_keeps_copies_together_and_flattens_for_others():
    X, y = np.concatenate([IMAGES, IMAGES]), np.tile(LABELS, 2)
    result = pp.compare(
        {"cnn": pp.Module(image_net()), "flat": pp.Linear()},
        torch.tensor(X),
        y,
        folds=2,
        methods=["committee"],
        baselines={"neighbours": KNeighborsClassifier(3)},
        **SHORT,
    )
    assert all(set(split.test % 40).isdisjoint(split.training % 40) for split in result.splits)
    training, test = result.splits[0]
    flat = X.reshape(80, -1)
    own = KNeighborsClassifier(3).fit(flat[training], y[training]).predict_proba(flat[test])
    np.testing.assert_allclose(result.methods["neighbours"].probabilities[test], own, atol=1e-6)
    assert result.methods["flat: committee"].estimator.sizes_.inputs == 6
    assert "from rows of shape (1, 2, 3)" in str(result)
    with pytest.raises(ValueError, match="Only the columns of a table"):
        result.importances()


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, lambda X: pd.DataFrame(X, columns=list("abc"))])
def test_baselines_count_tokens_and_do_not_measure_them(form, tmp_path):
    y, X = TOKENS[:, 0] % 2, form(TOKENS)
    result = pp.compare(pp.Module(token_net()), X[:45], y[:45], test=(X[45:], y[45:]), **SHORT)
    assert result.methods["linear"].log_loss < 0.4  # no line through the numbers gives their parity
    assert result.methods["committee"].estimator.sizes_.dtype == "int64"
    page = pp.write_report(result, tmp_path / "report.html").read_text()
    assert "Which inputs matter" in page and "Boundaries" not in page
