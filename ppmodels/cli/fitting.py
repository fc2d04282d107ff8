"""`ppmodels fit`."""

import warnings
from pathlib import Path

import typer

import ppmodels as pp
from ppmodels.cli.training import Training
from ppmodels.tables.cells import as_text
from ppmodels.tables.files.data import read_training


def fit_file(training: Training, method: str, output: Path) -> None:
    data = read_training(training.path, training.reading)
    problem = training.pose(data)
    from sklearn.exceptions import DataConversionWarning

    from ppmodels.estimators.base import check_arguments
    from ppmodels.estimators.storing import save

    ((family, process),) = problem.processes.items()
    kind = pp.Classifier if problem.task == "classify" else pp.Regressor
    estimator = kind(process, method, random_state=training.seed, **problem.settings)
    check_arguments(estimator)  # a misspelt method is refused before anything is printed
    training.tell(data, problem, err=False)
    # scikit-learn takes no fractions for labels.
    y = as_text(data.y) if problem.task == "classify" and data.y.dtype == float else data.y
    with training.workers(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DataConversionWarning)  # the notes have said it all
        estimator.fit(data.X, y)
    save(estimator, output, notes={"file": data.form._asdict()})
    typer.echo(f"Saved {output}: {family}, by the method {method!r}.")
