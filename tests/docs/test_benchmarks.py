"""The benchmarks need peers and data that the tests lack, so their source is read, not run."""

import ast
import inspect
import symtable
from pathlib import Path
from pkgutil import resolve_name

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = [*sorted(ROOT.glob("benchmarks/*.py")), ROOT / "docs/boundaries.py"]


def imported(tree):
    """The dotted name behind each name that is imported from ppmodels, at any depth."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names |= {each.asname or each.name: prefix + each.name for each in node.names}
    return {name: path for name, path in names.items() if path.partition(".")[0] == "ppmodels"}


def check_uses(source):
    """Raise if a name from ppmodels does not exist, or a call does not fit its signature."""
    tree = ast.parse(source)
    names = {name: resolve_name(path) for name, path in imported(tree).items()}

    def value(node):
        if isinstance(node, ast.Attribute) and (owner := value(node.value)) is not None:
            return getattr(owner, node.attr) if inspect.ismodule(owner) else None
        return names.get(node.id) if isinstance(node, ast.Name) else None

    for node in ast.walk(tree):
        value(node)
        if isinstance(node, ast.Call) and (function := value(node.func)) is not None:
            plain = [each for each in node.args if not isinstance(each, ast.Starred)]
            named = {each.arg: None for each in node.keywords if each.arg}
            is_whole = len(plain) + len(named) == len(node.args) + len(node.keywords)
            signature = inspect.signature(function)
            (signature.bind if is_whole else signature.bind_partial)(*plain, **named)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_what_the_script_uses_of_ppmodels_exists(script):
    check_uses(script.read_text("utf-8"))


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    from ppmodels.estimators.base import absent",
        "import ppmodels as pp\npp.plots.absent",
        "import ppmodels as pp\npp.Network(absent=1)",
        "from ppmodels import compare\ncompare(1)",
    ],
)
def test_an_outdated_use_is_found(source):
    with pytest.raises((AttributeError, TypeError)):
        check_uses(source)


def defined(script):
    table = symtable.symtable(script.read_text("utf-8"), script.name, "exec")
    return {each.get_name() for each in table.get_symbols() if each.is_local()}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_what_the_script_uses_of_its_neighbours_exists(script):
    neighbours = {each.stem: each for each in script.parent.glob("*.py") if each != script}
    nodes = list(ast.walk(ast.parse(script.read_text("utf-8"))))
    modules = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    used = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            used |= {(node.module, each.name) for each in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            used.add((node.value.id, node.attr))
    for module, name in used:
        assert module not in neighbours or name in defined(neighbours[module]), f"{module}.{name}"
