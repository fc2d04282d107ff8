"""Does the Bayes committee beat a single network on this table?"""

from collections.abc import Mapping, Sequence
from typing import Any

from ppmodels.comparison.plan import Plan, run_plans
from ppmodels.comparison.result import Comparison
from ppmodels.inference.samplers.base import Sampler
from ppmodels.process.plain import ProcessOrModel


def compare(
    process: ProcessOrModel | Sequence[ProcessOrModel] | Mapping[str, ProcessOrModel],
    X: Any,
    y: Any,
    *,
    test: tuple[Any, Any] | None = None,
    folds: Any = None,
    groups: Any = None,
    time: Any = None,
    sample_weight: Any = None,
    baselines: Mapping[str, Any] | None = None,
    task: str | None = None,
    methods: Sequence[str] | None = None,
    objective: str = "conditional",
    seed: int = 0,
    sampler: str | Sampler = "mclmc",
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    backend: str = "auto",
    n_jobs: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Score each method, and four cheap baselines, on rows that they have not seen.

    Args:
        process: A process or a Pyro `model(x, y=None)`; or a list of them, or a dict of names.
        test: `(X_test, y_test)`. Without it, the rows are split into folds.
        folds: How many shuffled, stratified folds; five by default. Or any scikit-learn splitter.
        groups: Each row's subject, or the name of that column. A group stays in one fold. By
            default a plain identifier is found, and copied rows are grouped; False turns that off.
        time: Each row's time, or the name of that column. Fits are then tested on later rows.
        sample_weight: Each row's weight, or the name of that column, for the fits and the scores.
        baselines: Your own scikit-learn estimators, by name.
        task: "classify" or "regress". If it is left out, the result says what was assumed.
        methods: By default "map", "laplace" and "committee", as far as the process has them.
        seed: For the folds and for every fit.
        n_jobs: How many fits run at once, through joblib. The scores do not depend on it.
        objective, sampler, num_chains, num_warmup, num_samples, backend: For the estimators.

    Returns:
        A `Comparison`. It prints as a table with a verdict: what to use, its gain and its cost.

    Example:
        >>> result = pp.compare(pp.Network(8), X, y)
        >>> result.verdict.recommended, result.verdict.winner, result.to_frame()
    """
    plan = Plan.of(
        process,
        X,
        y,
        test,
        folds=folds,
        groups=groups,
        time=time,
        sample_weight=sample_weight,
        baselines=baselines,
        task=task,
        methods=methods,
        objective=objective,
        seed=seed,
        sampler=sampler,
        num_chains=num_chains,
        num_warmup=num_warmup,
        num_samples=num_samples,
        backend=backend,
        n_jobs=n_jobs,
        progress=progress,
    )
    return run_plans([plan])[0]
