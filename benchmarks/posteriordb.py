"""The posteriordb cases: their data, and how far draws are from their references."""

import json
import re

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
    "kilpisjarvi": (
        "kilpisjarvi_mod-kilpisjarvi",
        ["x", "y", "pmualpha", "psalpha", "pmubeta", "psbeta"],
    ),
    "lotka_volterra": ("hudson_lynx_hare-lotka_volterra", ["y_init", "y"]),
    "nes": (
        "nes2000-nes",
        ["real_ideo", "race_adj", "age_discrete", "educ1", "gender", "income", "partyid7"],
    ),
    "diamonds": ("diamonds-diamonds", ["X", "Y"]),
    "accel_gp": (
        "mcycle_gp-accel_gp",
        ["Xgp_1", "slambda_1", "Xgp_sigma_1", "slambda_sigma_1", "Y"],
    ),
    "election88": (
        "election88-election88_full",
        ["black", "female", "v_prev_full", "age", "edu", "age_edu", "state", "region_full", "y"],
    ),
    "irt_2pl": ("irt_2pl-irt_2pl", ["y"]),
    "radon": (
        "radon_all-radon_hierarchical_intercept_noncentered",
        ["J", "county_idx", "log_uppm", "floor_measure", "log_radon"],
    ),
    "ovarian": (
        "ovarian-logistic_regression_rhs",
        ["x", "y", "scale_icept", "scale_global", "slab_scale", "slab_df"],
    ),
    "bym2": (
        "traffic_accident_nyc-bym2_offset_only",
        ["node1", "node2", "E", "scaling_factor", "y"],
    ),
}
INDICES = {"age", "edu", "age_edu", "state", "region_full", "county_idx", "node1", "node2"}
REFERENCE_DRAWS = 10_000


def load(data, case, as_array):
    """Return the model's arguments, with arrays made by `as_array`, and the reference or None."""
    if case == "network":
        table = np.loadtxt(data / "tabular" / "ripley_train.csv", delimiter=",", skiprows=1)
        x, y = table[:, :-1], table[:, -1].copy()
        return [as_array((x - x.mean(0)) / x.std(0)), as_array(y)], None
    file, names = CASES[case]
    content = json.loads((data / "posteriordb" / f"{file}.json").read_text())

    def argument(name):
        value = content["data"][name]
        if not isinstance(value, list):
            return value
        return as_array(np.array(value) - 1 if name in INDICES else np.array(value, dtype=float))

    return [argument(name) for name in names], content.get("reference")


def scalars(samples, reference):
    """The (chain, draw) array of each quantity in the reference, which counts from 1."""
    result = {}
    for label in reference:
        name, index = re.fullmatch(r"(\w+)(?:\[(\d+)\])?", label).groups()
        draws = np.asarray(samples[name])
        result[label] = draws if index is None else draws[..., int(index) - 1]
    return result


def flattened(samples):
    """The (chain, draw) array of each number in the sites."""
    return {
        f"{name}[{index}]": draws
        for name, x in samples.items()
        for index, draws in enumerate(np.moveaxis(np.reshape(x, (*x.shape[:2], -1)), -1, 0), 1)
    }


def moments(quantities):
    """Each quantity's mean and standard deviation, with their Monte Carlo standard errors."""
    result = {}
    for label, draws in quantities.items():
        # To first order, a standard deviation is the mean of these.
        squares = (draws - draws.mean()) ** 2 / (2 * draws.std())
        result[label] = {
            "mean": draws.mean(),
            "sd": draws.std(ddof=1),
            "mean_error": draws.std() / np.sqrt(ess(draws, "mean")),
            "sd_error": squares.std() / np.sqrt(ess(squares, "mean")),
            "sd_spread": squares.std(),
        }
    return result


def distances(ours, reference):
    """From each of our moments to the reference's, in combined Monte Carlo standard errors."""
    result = {}
    for label, theirs in reference.items():
        own = ours[label]
        # posteriordb gives no fourth moment, so the spread of ours stands in for it.
        for moment, spread in {"mean": theirs["sd"], "sd": own["sd_spread"]}.items():
            their_error = theirs.get(f"{moment}_error", spread / np.sqrt(REFERENCE_DRAWS))
            error = np.hypot(own[f"{moment}_error"], their_error)
            result[f"{moment} of {label}"] = float(abs(own[moment] - theirs[moment]) / error)
    return result


def discrepancies(quantities, reference):
    return distances(moments(quantities), reference)


def least_ess(quantities):
    return float(np.min([ess(draws, "bulk") for draws in quantities.values()]))


def ess(draws, method):
    from arviz_stats.base import array_stats  # which nutpie's environment lacks

    return array_stats.ess(draws, method=method)
