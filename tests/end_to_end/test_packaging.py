import ast
import html
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from sklearn.datasets import load_breast_cancer

import ppmodels as pp

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    # As in a checkout without symlinks. `build` makes the wheel from the source distribution.
    (source / "ppmodels/inference").unlink()
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


def as_git_url(source):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in [["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]]:
        run(*git, *step, cwd=source)
    return f"git+{source.as_uri()}"


def modules(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.py")}


@pytest.mark.long
@pytest.mark.parametrize("distribute", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.slow)])
def test_installed_command_runs_beside_a_users_inference_module(tmp_path, distribute):
    source, environment, home = (tmp_path / name for name in ["source", "environment", "home"])
    for name in ["ppmodels", "inference"]:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)
    for name in ["pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, source)
    expected = {path for path in modules(source / "ppmodels") if path.parts[0] != "inference"}
    expected |= {"inference" / path for path in modules(source / "inference")}

    # A path file lends the dependencies, but does not activate the editable install among them.
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/python*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(environment / "bin/python", "-m", "pip", "install", *offline, distribute(source))
    assert modules(packages / "ppmodels") == expected
    assert (packages / "ppmodels/py.typed").exists()
    assert not (packages / "inference").exists()

    home.mkdir()
    (home / "inference.py").write_text("raise SystemExit('imported the wrong inference')")
    variables = os.environ | {"PYTHONPATH": str(home)}
    command = ["demo"]
    if distribute is as_git_url:  # one whole demo is enough
        load_breast_cancer(as_frame=True).frame.to_csv(home / "table.csv", index=False)
        command = ["compare", "table.csv", "--model", "linear", "--method", "map", "--folds", "2"]
    command += ["--json", "--report", "report.html"]
    result = json.loads(run(environment / "bin/ppmodels", *command, cwd=home, env=variables))
    assert result["backend"] == "native"
    # Guessing the commoner class gives 37%, and logistic regression about 3%.
    errors = {name: method["error"] for name, method in result["methods"].items()}
    assert errors.pop("frequencies") > 0.3 and max(errors.values()) < 0.08
    page = html.unescape((home / "report.html").read_text("utf-8"))
    assert result["verdict"]["sentence"] in page and f"ppmodels {' '.join(command)}" in page
    assert "Not drawn" not in page


def test_a_clone_without_symlinks_can_be_imported(tmp_path):
    for name in ["ppmodels", "inference"]:
        ignore = shutil.ignore_patterns("inference")
        shutil.copytree(ROOT / name, tmp_path / name, ignore=ignore)
    (tmp_path / "ppmodels/inference").write_text("../inference")  # what git writes for the link
    code = "import ppmodels as pp, inspect; print(inspect.getfile(pp.ConvergenceWarning))"
    # Without site-packages, no installed copy can stand in.
    found = run(sys.executable, "-E", "-S", "-c", code, cwd=tmp_path)
    assert Path(found.strip()).samefile(tmp_path / "inference/errors.py")


@pytest.mark.parametrize("name", pp.__all__)
def test_public_names_load(name):
    assert getattr(pp, name).__name__.rpartition(".")[2] == name


@pytest.mark.long
def test_importing_the_package_loads_nothing_slow_and_its_plots_choose_no_back_end():
    code = """
import sys, ppmodels
assert not {"torch", "numpy", "pandas", "matplotlib"} & set(sys.modules)
ppmodels.plots
assert not {"torch", "matplotlib.pyplot"} & set(sys.modules)
"""
    run(sys.executable, "-c", code)


def test_type_checkers_see_the_same_names():
    imports = ast.walk(ast.parse(Path(pp.__file__).read_text()))
    declared = {node.asname for node in imports if isinstance(node, ast.alias) and node.asname}
    assert declared == set(pp.__all__)
