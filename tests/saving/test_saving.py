"""Saved models: the same model comes back, old files open, and bad files are refused."""

import copy
import errno
import json
import math
import os
import pickle
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import safetensors.numpy
import torch
from round_trip import assert_same, reloaded
from saved_models import PASSED_IN, SHORT, Shifted, answers
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import ppmodels as pp
from ppmodels.estimators import storing
from ppmodels.estimators.loading import read_notes
from ppmodels.estimators.storing import FORMAT, save
from ppmodels.inference.files import container
from ppmodels.saving import families

pytestmark = pytest.mark.filterwarnings(
    "ignore::ppmodels.inference.errors.ConvergenceWarning",
    "ignore:Missing values",
    "ignore:.*far outside its ordinary",
)

KEPT = sorted((Path(__file__).parents[1] / "compatibility").glob("*/*.safetensors"))
DOCS = Path(__file__).parents[2] / "docs"
X = np.random.default_rng(0).normal(size=(30, 2))
C = (X[:, 0] + X[:, 1] ** 2 > 0.5).astype(int)


def kept(name):
    return next(path for path in KEPT if path.stem == name)


def check_answers(estimator, path):
    record = json.loads(path.with_suffix(".json").read_text())
    found = answers(estimator, record["X"], record["y"])
    for name, expected in record["answers"].items():
        if np.asarray(expected).dtype.kind == "f":
            # Another processor rounds differently.
            np.testing.assert_allclose(found[name], expected, 1e-7, 1e-9, err_msg=name)
        else:
            assert_same(expected, found[name], name)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(scope="module")
def fitted():
    frame = pd.DataFrame({"größe": X[:, 0], "$": np.where(X[:, 1] > 0, "up", None)})
    return pp.Classifier(pp.Network(2), **SHORT).fit(frame, np.array(["no", "yes"])[C]), frame


@pytest.fixture
def rewritten(fitted, path):
    """Change the saved document, and give the file a right checksum."""

    def rewrite(change):
        fitted[0].save(path)
        document, arrays, _ = container.read(path, FORMAT)
        change(document)
        container.write(path, FORMAT, document, arrays)
        return path

    return rewrite


@pytest.mark.long
@pytest.mark.parametrize("old", KEPT, ids=lambda old: f"{old.parent.name}/{old.stem}")
def test_a_model_of_any_earlier_release_opens_whole_and_can_be_saved_again(old, path):
    estimator = pp.load(old, PASSED_IN.get(old.stem))
    check_answers(estimator, old)
    check_answers(reloaded(estimator, path, PASSED_IN.get(old.stem)), old)


def test_a_model_of_format_1_is_saved_again_in_the_latest_with_no_new_step(path):
    assert container.read(kept("network-default-numbers"), FORMAT)[2] == 1
    pp.load(kept("network-default-numbers")).save(path)
    document, _, version = container.read(path, FORMAT)
    assert version == FORMAT.version and document["target"]["knee"] is None
    assert [document["inputs"][key] for key in ("wild_cells", "warp", "widening")] == [None] * 3
    assert not pp.load(path).process_.linear_path


def test_the_kept_models_cover_every_family_and_method():
    documents = [container.read(old, FORMAT)[0] for old in KEPT]
    exported = {name: getattr(pp, name) for name in pp.__all__ if name[0].isupper()}
    built_in = {
        name: kind
        for name, kind in exported.items()
        if issubclass(kind, pp.Process) and kind.prior is not pp.Process.prior
    }
    assert built_in == families.FAMILIES
    assert {document["process"]["family"] for document in documents} >= built_in.keys()
    methods = {method for kind in built_in.values() for method in kind.methods}
    assert {document["fit"]["method"] for document in documents} == methods


def test_each_default_of_none_is_filled_in_by_a_fit_or_has_a_meaning_of_its_own():
    meanings = {"prior_scale", "noise_covariance", "priors", "cause_prior", "nodes"}
    meanings |= {"likelihood", "target_moments", "least_widths"}
    data = torch.eye(3), torch.zeros(3), pp.Sizes(3), torch.ones(1)
    for family in set(families.FAMILIES.values()) - {pp.Module}:  # whose choices are its findings
        for name, value in family().for_data(*data).get_params(deep=False).items():
            assert value is not None or name in meanings or (family, name) == (pp.Mixture, "family")


def test_every_field_of_what_a_fit_learns_has_a_key():
    machine = {"backend", "device", "n_jobs", "progress"}
    records = [value for value in vars(storing).values() if isinstance(value, storing._Fields)]
    assert records
    for record in records:
        named = {entry.rpartition("=")[2] for entry in record.keys.split()}
        assert {field.name for field in fields(record.kind)} - machine == named


@pytest.mark.long
def test_a_later_release_with_other_defaults_opens_the_same_model(monkeypatch):
    layers, count = pp.Network._layers, pp.Mixture._count
    monkeypatch.setattr(pp.Network, "_layers", lambda p, s: layers(copy_with(p, hidden=3), s))
    monkeypatch.setattr(pp.Mixture, "_count", lambda p, s: count(copy_with(p, components=3), s))
    monkeypatch.setattr(pp.ExactGibbs, "_family", property(lambda p: p.family or pp.Network(3)))

    def copy_with(process, **defaults):
        unset = {k: v for k, v in defaults.items() if getattr(process, k) is None}
        return clone(process).set_params(**unset)

    for name in ("network-default", "mixture", "exact-gibbs"):
        check_answers(pp.load(kept(name)), kept(name))
    check_answers(pp.load(kept("mixture"), pp.Mixture()), kept("mixture"))


def test_a_process_may_be_passed_as_it_was_given_although_the_fit_changed_it():
    for name, process in (("linear-joint", pp.Linear()), ("network-default", pp.Network())):
        estimator = pp.load(kept(name), process)
        assert estimator.process_.get_params() != process.get_params()
        check_answers(estimator, kept(name))


@pytest.mark.long
def test_a_new_python_process_predicts_the_same_bits(fitted, tmp_path):
    (table, frame), words = fitted, ["ab", "bca", "c"] * 10
    fits = [
        (table.with_class_prior([1, 3]), frame),
        (pp.Classifier(pp.HMM(2), **SHORT).fit(words, C), words),
        (pp.Classifier(pp.Network(2), "laplace", **SHORT).fit(X, C), X),
    ]
    for index, (estimator, rows) in enumerate(fits):
        estimator.save(tmp_path / f"{index}.model")
        (tmp_path / f"{index}.pickle").write_bytes(pickle.dumps((copy.deepcopy(estimator), rows)))
    script = """if True:
        import json, pathlib, pickle, ppmodels as pp
        for index in range(3):
            pickled, rows = pickle.loads(pathlib.Path(f"{index}.pickle").read_bytes())
            for twin in (pp.load(f"{index}.model"), pickled):
                print(json.dumps([twin.predict(rows).tolist(), twin.predict_proba(rows).tolist()]))
    """
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    expected = [[e.predict(rows).tolist(), e.predict_proba(rows).tolist()] for e, rows in fits]
    assert list(map(json.loads, output.splitlines())) == [x for x in expected for _ in range(2)]


@pytest.mark.long
@pytest.mark.parametrize(
    "labels",
    [
        np.array([-3, 2**62]),
        np.array([1, 255], dtype=np.uint8),
        np.array([0.0, 2.0], dtype=np.float32),
        np.array([False, True]),
        np.array(["", "=é\n\U0001f600\ud800"]),
        np.array(["1", "NaN"], dtype=object),
        np.array(["2020-01-01", "2021-01-01"], dtype="datetime64[D]"),
        pd.Categorical(["z", "a"]),
        pd.array([4, 7], dtype="Int64"),
        pd.array([True, False], dtype="boolean"),
        pd.array(["x", "y"], dtype="string"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_come_back_with_their_type(labels, path):
    y = labels[C] if isinstance(labels, np.ndarray) else pd.Series(labels[C])
    estimator = pp.Classifier(pp.Linear(prior_scale=1.0), "map", **SHORT).fit(X, y)
    twin = reloaded(estimator, path)
    np.testing.assert_array_equal(twin.predict(X), estimator.predict(X), strict=True)
    np.testing.assert_array_equal(twin.log_predictive(X, y), estimator.log_predictive(X, y))


def test_diagnostics_and_notes_keep_what_json_lacks_and_the_header_is_strict_json(fitted, path):
    odd = {
        "floats": [math.nan, math.inf, -math.inf, -0.0, 5e-324, 1.0, np.float32(0.1), 10**30],
        "symbols": (b"\x00\xff", "a", True, None, ()),
        "keys": [{1: "a", (2, 3): "b"}, {"$": "tuple", "value": []}],
        "a/b": torch.tensor(2.5),
        "a": {"b": torch.arange(6).reshape(2, 3).T, "c": np.zeros((0, 2)), "d": np.array([["x"]])},
    }
    estimator = copy.deepcopy(fitted[0])
    estimator.posterior_.diagnostics |= odd
    reloaded(estimator, path)
    save(estimator, path, notes=odd)
    assert_same(odd, read_notes(path), "notes")
    with safetensors.safe_open(path, "np") as file:
        json.loads(file.metadata()["model"], parse_constant=pytest.fail)
        weights = file.get_tensor("posterior/samples/weight_out")
    np.testing.assert_array_equal(weights, estimator.posterior_.samples["weight_out"])


def test_a_loaded_model_finds_columns_by_name_and_refits_as_the_original(fitted, path):
    estimator, frame = fitted
    twin = reloaded(estimator, path)
    path.write_bytes(b"")
    expected = estimator.predict_proba(frame)
    np.testing.assert_array_equal(twin.predict_proba(frame.iloc[:, ::-1]), expected)
    np.testing.assert_array_equal(clone(twin).fit(frame, C).predict_proba(frame), expected)


def test_what_was_set_after_the_fit_or_belongs_to_the_machine_does_not_matter(fitted, path):
    estimator, frame = copy.deepcopy(fitted)
    estimator.set_params(process__hidden=(5,), method="map", device="cuda:7")
    twin = reloaded(estimator, path)
    np.testing.assert_array_equal(twin.predict_proba(frame), fitted[0].predict_proba(frame))
    estimator.set_params(random_state=np.random.RandomState(3)).save(path)
    assert pp.load(path).random_state == 0  # the seed that the fit used


def test_settings_may_be_arrays_and_numpy_numbers(path):
    process = pp.Linear(prior_scale=np.float64(2), noise_covariance=np.array([[1, 0.5], [0.5, 2]]))
    estimator = pp.Regressor(process, "map", **SHORT).fit(X, X[:, ::-1])
    estimator.save(path)
    for twin in (pp.load(path), pp.load(path, process)):
        np.testing.assert_array_equal(twin.predict(X, True), estimator.predict(X, True))
        np.testing.assert_array_equal(twin.model_.gain, estimator.model_.gain)
    with pytest.raises(ValueError, match="fitted with noise_covariance="):
        pp.load(path, clone(process).set_params(noise_covariance=np.eye(2)))


class OtherHead(Shifted):
    def effect(self, c, theta):
        return dist.Laplace(theta["mean"][c], self.width).to_event(1)


class OtherSites(Shifted):
    def prior(self, sizes):
        return pp.Linear(prior_scale=1.0).prior(sizes)


class Renamed(Shifted):
    pass


GAMMA = {"rate": dist.Gamma(2.0, 0.5)}


@pytest.mark.parametrize(
    ("name", "process", "message"),
    [
        ("own-process", None, r"Shifted, a process of your own.*process=\.\.\."),
        ("own-process", Shifted(2.0), r"fitted with width=1\.0, but the given Shifted has 2\.0"),
        ("own-process", pp.Network(), r"settings \['width'\] that the given Network lacks"),
        ("own-process", OtherHead(), "OtherHead does not predict what the saved process did"),
        ("own-process", OtherSites(), "site 'weight' is absent in the file"),
        ("mixture-counts", None, "Mixture, whose family and priors a file cannot hold"),
        ("mixture-counts", pp.Mixture(2), "its family was an object"),
        ("mixture-counts", pp.Mixture(2, family=dist.Exponential, priors=GAMMA), "not predict"),
        ("network-table", pp.Network(2, activation="sigmoid"), "activation='tanh'"),
    ],
)
def test_a_process_that_is_missing_or_not_the_saved_one_is_refused(name, process, message):
    with pytest.raises(ValueError, match=message):
        pp.load(kept(name), process)


def test_a_renamed_process_is_accepted_but_its_class_is_not():
    check_answers(pp.load(kept("own-process"), Renamed()), kept("own-process"))
    with pytest.raises(TypeError, match="must be a Process"):
        pp.load(kept("own-process"), Shifted)


def as_if_fitted(estimator, process):
    estimator.process_, estimator._result = process, replace(estimator._result, process=process)
    return process


def test_a_distribution_among_the_settings_is_checked_by_what_it_predicts(path):
    estimator = pp.load(kept("exact-gibbs"))
    estimator.process = pp.ExactGibbs(None, dist.Normal(0.0, 2.0), draws=64)
    as_if_fitted(estimator, clone(estimator.process).set_params(family=pp.RBF(8)))
    twin = reloaded(estimator, path, pp.ExactGibbs(None, dist.Normal(0.0, 2.0), draws=64))
    np.testing.assert_array_equal(twin.predict(X), estimator.predict(X))
    with pytest.raises(ValueError, match="does not predict what the saved process did"):
        pp.load(path, pp.ExactGibbs(None, dist.Normal(0.0, 1.0), draws=64))
    with pytest.raises(ValueError, match="fitted with units="):
        pp.load(path, pp.ExactGibbs(pp.RBF(3), dist.Normal(0.0, 2.0), draws=64))


def test_a_process_that_takes_no_made_up_rows_is_known_by_its_name(path):
    class Demanding(Shifted):
        def head(self, x, theta):
            assert len(x) == len(X)
            return super().head(x, theta)

    estimator = pp.load(kept("own-process"), Shifted())
    estimator.process = as_if_fitted(estimator, Demanding())
    twin = reloaded(estimator, path, Demanding())
    np.testing.assert_array_equal(twin.predict_proba(X), estimator.predict_proba(X))
    with pytest.raises(ValueError, match="fitted with Demanding, not with Shifted"):
        pp.load(path, Shifted())


def test_a_subclass_is_never_taken_for_the_family_whose_name_it_has(fitted, path):
    own = type("Network", (pp.Network,), {})(2)
    estimator = copy.copy(fitted[0])
    estimator.process = as_if_fitted(estimator, own)
    assert type(reloaded(estimator, path, own).process_) is type(own)
    with pytest.raises(ValueError, match="a process of your own"):
        pp.load(path)


def test_only_a_fitted_classifier_or_regressor_is_saved(fitted, path):
    with pytest.raises(NotFittedError):
        pp.Classifier().save(path)
    own = copy.copy(fitted[0])
    own.__class__ = type("Own", (pp.Classifier,), {})
    with pytest.raises(ValueError, match="Own is a subclass"):
        own.save(path)
    assert not path.exists()


def test_a_file_that_is_cut_or_changed_anywhere_is_refused(fitted, path):
    fitted[0].save(path)
    content = path.read_bytes()
    for place in {*range(12), *range(12, len(content), 23), len(content) - 1}:
        path.write_bytes(content[:place])
        with pytest.raises(ValueError, match="truncated"):
            pp.load(path)
        path.write_bytes(content[:place] + bytes([content[place] ^ 2]) + content[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|truncated|not a model|newer"):
            pp.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"size,label\n1,a\n2,b\n", "not a model saved by ppmodels"),
        (pickle.dumps({"weights": [1.0]}), "looks like a pickle"),
        (safetensors.numpy.save({"w": np.ones(2)}), "some other program"),
        (safetensors.numpy.save({}, {"ppmodels_format": "4"}), "newer ppmodels, in format 4"),
        (safetensors.numpy.save({}, {"ppmodels_format": "x"}), "format version is 'x'"),
    ],
    ids=["table", "pickle", "safetensors", "newer", "no version"],
)
def test_a_foreign_or_newer_file_is_refused(content, message, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        pp.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda document: document["process"].update(family="this.Network"),
        lambda document: document.update(estimator="this.Classifier"),
        lambda document: document.update(notes={"$": "this", "value": 0}),
        lambda document: document.pop("target"),
        lambda document: document["arguments"].update(fit=0),
    ],
)
def test_a_document_outside_the_format_is_refused_and_imports_nothing(change, rewritten):
    with pytest.raises(ValueError, match="does not follow the format"):
        pp.load(rewritten(change))
    assert "this" not in sys.modules


def test_a_failed_save_leaves_the_old_file_and_nothing_else(fitted, path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=r"cannot be saved \(at notes/when\)"):
        save(fitted[0], path, {"when": object()})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=rf"No space.*{path.name}"):
        fitted[0].save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (b"old", [path])


def test_a_saved_file_is_an_ordinary_file(fitted, path, tmp_path):
    (plain := tmp_path / "plain").touch()
    fitted[0].save(str(path))
    assert path.stat().st_mode == plain.stat().st_mode
    plain.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(plain)
    fitted[0].save(link)
    assert link.is_symlink()
    assert (plain.stat().st_mode & 0o777, plain.stat().st_size) == (0o640, path.stat().st_size)
    with pytest.raises(ValueError, match="is a folder"):
        fitted[0].save(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent/model'"):
        fitted[0].save(tmp_path / "absent" / "model")


def test_the_manual_names_every_key_of_the_format():
    page = (DOCS / "saving.md").read_text()
    document = container.read(kept("network-laplace"), FORMAT)[0]
    newer = container.read(kept("network-awkward"), FORMAT)[0]
    steps = [newer["inputs"][key] for key in ("wild_cells", "warp", "widening")]
    parts = [document[key] for key in ("inputs", "target", "posterior", "process", "laplace")]
    parts += [document["inputs"]["columns"][0], document["laplace"]["gaussian"], document["probe"]]
    parts += [newer["inputs"], newer["target"], *steps]
    module = container.read(kept("module-layers"), FORMAT)[0]
    parts += [module["inputs"], module["process"], module["process"]["module"]]
    assert [key for part in (document, *parts) for key in part if f"`{key}`" not in page] == []
