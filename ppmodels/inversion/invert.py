"""`invert`, which learns the posterior of any simulator, and `train_guide`, its simple case."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ppmodels import limits
from ppmodels.estimators.classifier import Classifier
from ppmodels.estimators.regressor import Regressor
from ppmodels.inference.options import check_choice, check_count
from ppmodels.inference.parallel.tasks import worker_count
from ppmodels.inversion.effects import Summary, summaries
from ppmodels.inversion.factors import METHODS
from ppmodels.inversion.fitting import FEWEST_PAIRS, fit_chain, prepare
from ppmodels.inversion.guide import Guide
from ppmodels.inversion.programs import unpadded
from ppmodels.inversion.simulation import ProcessSimulator, checked_pairs, simulator_for, stream
from ppmodels.inversion.weighting import check_weighting
from ppmodels.process.contract import Process
from ppmodels.process.plain import ProcessOrModel
from ppmodels.process.sizes import Sizes

_TRAINING = 1  # a use of a seed
_USUAL_ROWS = 1000


def invert(
    model: Callable[..., Any] | Process | Mapping[str, Any],
    *args: Any,
    causes: Sequence[str] | None = None,
    effects: Sequence[str] | None = None,
    rows: int | None = None,
    method: str = "committee",
    summary: Summary | Mapping[str, Summary] = "auto",
    pairs: Mapping[str, Any] | None = None,
    vectorised: bool = False,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Guide:
    """Simulate `model(*args, **model_kwargs)`, and learn the posterior of its causes.

    Args:
        model: A Pyro program, which needs no likelihood. Or a `Process`, with θ and the sizes as
            `args`. Or a dict of pairs, each with rows on its first axis.
        causes, effects: The names of the sites to infer, and of those that will be observed. The
            simulation sums out all other latents. "_RETURN" is what the model returns.
        rows: How many simulations to run: 1,000 by default.
        method: "committee" or "map".
        summary: For every effect, or in a dict for some: "vector"; "series" or exchangeable "rows"
            along the first axis; or a function of one value. "auto" decides from the simulations.
        pairs: Simulations that you have already. The model then only gives the causes' priors.
        vectorised: Whether to run the model inside one more plate, for a simulator in NumPy that
            takes many rows at once. One in torch is vectorised without this.
        seed: The same seed gives the same guide, whatever `n_jobs` is.
        n_jobs: How many processes share the simulations, and then the causes' networks.

    Returns:
        A `Guide`, with `sample`, `log_prob`, `summary`, `check` and `save`.

    Example:
        def model():
            c = pyro.sample("c", dist.Uniform(-2.0, 2.0))
            pyro.sample("x", dist.Normal(c**2, 0.1))

        guide = pp.invert(model, causes=["c"], effects=["x"])
        guide.sample({"x": 2.0}, 400)["c"]  # near −1.4 and 1.4
    """
    check_choice("method", method, METHODS)
    check_count("seed", seed, 0)
    worker_count(n_jobs)
    if isinstance(model, Process):
        causes, effects = causes or ["c"], effects or ["x"]
    causes, effects = _names("causes", causes), _names("effects", effects)
    if shared := set(causes) & set(effects):
        raise ValueError(f"{shared.pop()!r} cannot be both a cause and an effect.")
    forms, simulator = summaries(summary, effects), None
    if not isinstance(model, Mapping):
        simulator = simulator_for(model, args, model_kwargs, vectorised, causes, effects)
    elif args or model_kwargs or pairs is not None:
        raise ValueError("Pairs take no arguments. To give them a prior, pass a model and pairs=.")
    else:
        pairs = model
    if pairs is not None and rows is not None:
        raise ValueError("Give rows or pairs, not both: all the pairs are used.")
    if pairs is None:
        check_count("rows", rows := _USUAL_ROWS if rows is None else rows, FEWEST_PAIRS)
        limits.check_table(rows, 1)
    sites = simulator.first_sites(up_to_causes=pairs is not None) if simulator else {}
    if simulator and rows:
        check_weighting(simulator.program, causes, effects, sites)
        made = simulator.pairs(rows, stream(seed, _TRAINING), n_jobs, progress)
    else:
        made = checked_pairs(pairs, [*causes, *effects])
        for name in made.values.keys() & sites.keys() & set(causes):
            made.values[name] = unpadded(made.values[name], sites[name]["value"].shape)
    lesson = prepare(
        made.values, causes, forms, simulator.program if simulator else None, sites, seed
    )
    facts = {"method": method, "rows": len(lesson.inputs), "invalid": made.invalid}
    return Guide(
        lesson.effects, fit_chain(lesson, method, n_jobs, progress), facts, simulator, lesson
    )


def train_guide(
    process: Process,
    theta: Mapping[str, Any],
    sizes: Sizes,
    guide: ProcessOrModel | None = None,
    *,
    rows: int = 5000,
    method: str = "map",
    seed: int = 0,
    progress: bool = True,
) -> Classifier | Regressor:
    """Invert `process` at θ by maximising G: fit the head of `guide` to simulated pairs.

    The guide is the process's own family by default, and may be simpler or of another family.
    It learns from the pairs that `invert` would, which gives a guide that can be sampled.

    Returns:
        A fitted estimator, which takes x in the process's units. Its labels are the class numbers.

    Example:
        >>> truth = pp.Linear().simulate(10, pp.Sizes(2, classes=3))
        >>> pp.train_guide(pp.Linear(), truth.theta, truth.sizes).predict_proba(truth.X)
    """
    check_count("seed", seed, 0)
    pairs = ProcessSimulator(process, theta, sizes).simulated(rows, stream(seed, _TRAINING))
    if sizes.classes is not None and (absent := set(range(sizes.classes)) - set(pairs.y.tolist())):
        raise ValueError(f"Class {min(absent)} is in none of the {rows} rows. Simulate more rows.")
    estimator = Regressor if sizes.task == "regress" else Classifier
    family = process if guide is None else guide
    return estimator(family, method, progress=progress, random_state=seed).fit(pairs.X, pairs.y)


def _names(role: str, names: Sequence[str] | None) -> list[str]:
    found = [names] if isinstance(names, str) else list(names or ())
    if not found or not all(isinstance(name, str) for name in found):
        raise ValueError(f"{role} must be a list of the names of sites, not {names!r}.")
    return list(dict.fromkeys(found))
