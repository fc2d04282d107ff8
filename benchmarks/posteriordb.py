"""The posteriordb cases: their data, and how far draws are from their references."""

import json
import re

import arviz as az
import numpy as np

# For each case, its file and the entries of its data that the model takes.
CASES = {
    "arK": ("arK-arK", ["y", "K"]),
    "eight_schools": ("eight_schools_noncentered", ["y", "sigma"]),
    "garch11": ("garch11", ["y", "sigma1"]),
    "gp_pois_regr": ("gp_pois_regr-gp_pois_regr", ["x", "k"]),
    "gp_regr": ("gp_pois_regr-gp_regr", ["x", "y"]),
    "hmm_example": ("hmm_example", ["y"]),
    "kidiq": ("kidiq-kidscore_momiq", ["mom_iq", "kid_score"]),
    "low_dim_gauss_mix": ("low_dim_gauss_mix", ["y"]),
    "sblrc": ("sblrc-blr", ["X", "y"]),
}
REFERENCE_DRAWS = 10_000


def load(data, case, as_array):
    """Return the model's arguments, with float64 arrays made by `as_array`, and the reference."""
    file, names = CASES[case]
    content = json.loads((data / "posteriordb" / f"{file}.json").read_text())
    values = [content["data"][name] for name in names]
    arguments = [as_array(np.array(v, dtype=float)) if isinstance(v, list) else v for v in values]
    return arguments, content["reference"]


def scalars(samples, reference):
    """The (chain, draw) array of each quantity in the reference, which counts from 1."""
    result = {}
    for label in reference:
        name, index = re.fullmatch(r"(\w+)(?:\[(\d+)\])?", label).groups()
        draws = np.asarray(samples[name])
        result[label] = draws if index is None else draws[..., int(index) - 1]
    return result


def discrepancies(quantities, reference):
    """The error of every mean and standard deviation, in combined Monte Carlo standard errors."""
    result = {}
    for label, draws in quantities.items():
        # To first order, a standard deviation is the mean of these. The reference gives no fourth
        # moment, so the spread of ours stands in for it.
        squares = (draws - draws.mean()) ** 2 / (2 * draws.std())
        for moment, estimate, terms, variance in [
            ("mean", draws.mean(), draws, reference[label]["sd"] ** 2),
            ("sd", draws.std(ddof=1), squares, squares.var()),
        ]:
            own_error = terms.std() / np.sqrt(az.ess(terms, method="mean"))
            error = np.sqrt(own_error**2 + variance / REFERENCE_DRAWS)
            result[f"{moment} of {label}"] = float(abs(estimate - reference[label][moment]) / error)
    return result


def least_ess(quantities):
    return float(np.min([az.ess(draws, method="bulk") for draws in quantities.values()]))
