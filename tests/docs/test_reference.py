"""docs/reference.md defines what is public, so it must match the code."""

import inspect
import re
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

import ppmodels as pp

PAGE = Path(__file__).parents[2] / "docs/reference.md"
RESULTS = {
    "comparison.ranking": ["Ranking"],
    "comparison.result": ["Comparison"],
    "comparison.scores": ["Score"],
    "comparison.study": ["Study"],
    "comparison.verdict": ["Verdict"],
    "version_spaces.decisions": ["Choice"],
    "inference.density.log_density": ["LogDensity"],
    "inference.networks.laplace": ["Evidence"],
    "distributions.hmm.fitted": ["FittedHMM"],
    "inversion.checks": ["GuideCheck", "GuideVerdict"],
    "inversion.correction": ["Corrected"],
    "process.simulated": ["Simulated"],
    "sampler_studies.calibration": ["Calibration"],
    "sampler_studies.result": ["SamplerStudy"],
    "version_spaces.mitchell": ["Concepts"],
    "version_spaces.spaces": ["VersionSpace", "PerceptronSpace", "NetworkSpace"],
}


@pytest.fixture(scope="module")
def names():
    return public_names()


def public_names():
    found = {name: getattr(pp, name) for name in pp.__all__}
    for module, classes in RESULTS.items():
        found |= {name: getattr(import_module(f"ppmodels.{module}"), name) for name in classes}
    return SimpleNamespace(**found)


def entries():
    """The dotted names in the tables' first column, each with its arguments if it has any."""
    cells = re.findall(r"^\| (`.*?) \|", PAGE.read_text("utf-8"), re.MULTILINE)
    found, owner = {}, ""
    for name, arguments in re.findall(r"`([\w.]+)(\(.*?\))?`", " ".join(cells)):
        name = owner + name if name.startswith(".") else name
        found[name], owner = arguments, name.partition(".")[0]
    return found


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def ours(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("ppmodels")]


def test_every_export_is_named():
    spaces = {"plots", "samplers", "studies", "targets"}
    expected = set(pp.__all__) - spaces
    expected |= {f"{space}.{name}" for space in spaces for name in getattr(pp, space).__all__}
    assert expected - {*entries(), *(name.partition(".")[0] for name in entries())} == set()


def test_every_public_method_is_named(names):
    """On its own class, or on one that shares the base that defines it."""
    named = {
        (base, member)
        for owner, _, member in (name.partition(".") for name in entries())
        if inspect.isclass(cls := getattr(names, owner))
        for base in ours(cls)
    }
    unnamed = {
        f"{cls.__name__}.{member}"
        for cls in filter(inspect.isclass, vars(names).values())
        for base in ours(cls)
        for member, value in vars(base).items()
        if isinstance(value, property | classmethod | staticmethod) or inspect.isfunction(value)
        if not member.startswith("_") and member != "set_params"
        if not any((other, member) in named for other in ours(cls))
    }
    assert unnamed == set()


def test_signatures_are_the_real_ones(names):
    shown = {name: arguments for name, arguments in entries().items() if arguments}
    assert len(shown) > 50
    assert shown == {name: signature(reduce(getattr, name.split("."), names)) for name in shown}


@pytest.mark.long
def test_attributes_exist(names):
    for name, arguments in entries().items():
        owner, _, member = name.partition(".")
        cls = getattr(names, owner)
        if member and not arguments and inspect.ismodule(cls):
            assert inspect.isclass(getattr(cls, member)), name
        elif member and not arguments:
            assert not inspect.isfunction(getattr(cls, member, None)), f"{name} has arguments"
            source = "".join(map(inspect.getsource, ours(cls)))
            is_set = re.search(rf"self\.{member}\b[^=\n]* = |^    {member}: ", source, re.MULTILINE)
            assert hasattr(cls, member) or is_set, name
