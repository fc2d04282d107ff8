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
    folds: int | None = None,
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
    """Score each method, and three cheap baselines, on rows that they have not seen.

    The result prints as a table with a verdict, and shows itself in a notebook.

    Args:
        process: A process or a Pyro `model(x, y=None)`; or a list of them, or a dict of names.
        test: `(X_test, y_test)`. Without it, the rows are split into folds.
        folds: How many shuffled, stratified folds; five by default.
        task: "classify" or "regress". If it is left out, the result says what was assumed.
        methods: By default "map", "laplace" and "committee", as far as the process has them.
        seed: For the folds and for every fit.
        n_jobs: How many fits run at once, through joblib. The scores do not depend on it.
        objective, sampler, num_chains, num_warmup, num_samples, backend: For the estimators.

    Example:
        >>> result = pp.compare(pp.Network(8), X, y)
        >>> result.verdict.winner, result.to_frame()
    """
    plan = Plan.of(
        process,
        X,
        y,
        test,
        folds=folds,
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
