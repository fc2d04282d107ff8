"""Try a module on a few rows, to learn how to run it, and to refuse it if it has no posterior."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks

from ppmodels import limits
from ppmodels.inference.model.counting import TensorCount
from ppmodels.inference.model.promotion import Promotion
from ppmodels.modules.copies import copy_of
from ppmodels.modules.outputs import Unsquashed
from ppmodels.modules.runner import Habits, Parameters, Runner
from ppmodels.modules.tokens import check_tokens
from ppmodels.modules.usage import Usage

ROWS, _ROWS_SEEN = 5, 64
_LARGE = 100_000  # frozen weights, from which their own float32 is worth its speed
_CHECKPOINT = "it uses torch.utils.checkpoint. Do so only if self.training"


def varied_rows(x: Tensor) -> list[int]:
    """The numbers of a few rows from all over x. Equal rows would hide any mixing of rows."""
    seen = torch.linspace(0, len(x) - 1, _ROWS_SEEN, dtype=torch.float64).long().tolist()
    distinct = [*{x[row].double().numpy().tobytes(): row for row in seen}.values()]
    return [distinct[k * len(distinct) // ROWS] for k in range(ROWS)]


def materialised(module: nn.Module, x: Tensor) -> nn.Module:
    """The module, or if it is lazy, a copy that has run once."""
    if not any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        return module
    module = copy_of(module)
    modes = {part: part.training for part in module.modules()}
    module.eval()
    dtype = next(module.parameters()).dtype
    with torch.no_grad():
        _as_floats_or_integers(
            lambda whole: module(x.to(torch.int64 if whole else dtype, copy=True)), x
        )
    for part, mode in modes.items():
        part.training = mode
    return module


def survey(
    module: nn.Module, x: Tensor, row_numbers: list[int], *, has_classes: bool, may_split: bool
) -> Runner:
    """A runner with the right habits for rows like x."""
    free = [name for name, value in module.named_parameters() if value.requires_grad]
    if not free:
        raise ValueError(
            "The module has no parameter with requires_grad=True, so there is nothing to fit. "
            "Unfreeze some, as with module[-1].requires_grad_(True)."
        )
    frozen = [value for value in module.parameters() if not value.requires_grad]
    is_large = sum(value.numel() for value in frozen if value.dtype != torch.float64) > _LARGE
    runner = Runner(module, Habits(tuple(x.shape[1:]), tuple(free), is_single=is_large))
    if odd := [name for name in free if runner.given[name].is_complex()]:
        raise ValueError(f"The parameter {odd[0]!r} is complex. Hold it as two real ones.")
    with runner.precision():
        _as_floats_or_integers(lambda whole: _first_run(runner, x, row_numbers, whole), x)
    limits.check_weights(sum(runner.given[name].numel() for name in runner.habits.trainable))
    with torch.no_grad():
        _check_writes(runner, x)
        theta = shaken(runner)
        expected = _check_rows(runner, theta, x)
        if may_split and len(runner.habits.trainable) < len(runner.given):
            _try_to_split(runner, theta, x, expected)
        if has_classes:
            _find_logits(runner, runner.features(x))
    return runner


def shaken(runner: Runner, seed: int = 0) -> dict[str, Tensor]:
    """Parameters near the module's own. A layer that begins at zero would hide all before it."""
    generator, found = torch.Generator().manual_seed(seed), {}
    for name in runner.habits.trainable:
        value = runner.given[name].double()
        noise = torch.randn(value.shape, generator=generator, dtype=torch.float64)
        size = value.square().mean().sqrt()
        found[name] = value + noise * (0.3 * size if size > 0 else 0.03)
    return found


def _as_floats_or_integers(run: Callable[[bool], Any], x: Tensor) -> None:
    errors = []
    for takes_integers in (False, True):
        try:
            run(takes_integers)
        except (RuntimeError, IndexError, AssertionError) as error:
            errors.append(error)
        else:
            return
    cause = errors[any(word in str(errors[0]) for word in ("Long", "long"))]  # it wants indices
    raise ValueError(
        f"The module fails on X, whose rows have the shape {tuple(x.shape[1:])}: {cause}"
    ) from cause


def _first_run(runner: Runner, x: Tensor, row_numbers: list[int], takes_integers: bool) -> None:
    """Find the parameters that a gradient reaches, or might. Training would move no others."""
    runner.adopt(replace(runner.habits, takes_integers=takes_integers))

    def note_symbols(layer: Any, args: Sequence[Tensor]) -> None:
        if takes_integers and args and args[0].flatten().equal(x.flatten().long()):
            runner.adopt(replace(runner.habits, symbols=layer.num_embeddings))
        if takes_integers:
            check_tokens(x, runner.habits, row_numbers)

    theta = {k: v.to(runner.dtype).requires_grad_() for k, v in shaken(runner).items()}
    layers = [part for part in runner.module.modules() if isinstance(part, nn.Embedding)]
    hooks = [layer.register_forward_pre_hook(note_symbols) for layer in layers]
    try:
        # A checkpoint would run again in the backward pass, when the parameters have been put back.
        with (
            disable_saved_tensors_hooks(_CHECKPOINT),
            TensorCount() as counted,
            Usage(theta) as use,
        ):
            total = runner.outputs(theta, x).sum()
    finally:
        for hook in hooks:
            hook.remove()
    if not total.requires_grad:
        raise ValueError("No gradient leads from the module's output to a trainable parameter.")
    slopes = torch.autograd.grad(total, list(theta.values()), allow_unused=True)
    pairs = zip(theta, slopes, strict=True)
    reached = tuple(name for name, slope in pairs if slope is not None or name in use.skipped)
    runner.adopt(replace(runner.habits, trainable=reached, values=counted.elements // len(x)))


def _check_writes(runner: Runner, x: Tensor) -> None:
    """With weights so large that a bound on them would bite."""
    large = {name: 100 * value.to(runner.dtype) for name, value in shaken(runner).items()}
    theta = {name: value.clone() for name, value in large.items()}
    with suppress(RuntimeError, ValueError, IndexError, AssertionError), runner.precision():
        runner.outputs(theta, x)
    if changed := [name for name in theta if not theta[name].equal(large[name])]:
        raise ValueError(
            f"The module overwrites its parameter {changed[0]!r} as it runs. Freeze it, or leave "
            "that out: the prior keeps the weights small."
        )


def _check_rows(runner: Runner, theta: Parameters, x: Tensor) -> Tensor:
    """The outputs, if each row's depend on that row alone."""

    def run(rows: Any) -> Tensor:
        with runner.precision():
            return runner.outputs(theta, x[rows])

    whole = run(slice(None))
    if not _agree(run(slice(None)), whole, runner):
        raise ValueError(
            "The module gives different outputs for the same rows, even after eval(). It must "
            "draw no random numbers and keep no state. If it calls F.dropout, pass "
            "training=self.training."
        )
    some = [len(x) - 1, 0, 0]
    if not _agree(run(some), whole[some], runner):
        raise ValueError(
            "The module's output for a row depends on the other rows, so it has no likelihood for "
            "each. Look for a recurrent or attention layer without batch_first=True, a batch norm "
            "with track_running_stats=False, or a softmax or mean over the first axis."
        )
    with suppress(RuntimeError, IndexError, ValueError, AssertionError):
        if _agree(run([0]), whole[:1], runner):
            return whole
    runner.adopt(replace(runner.habits, needs_two_rows=True))
    return whole


def _try_to_split(runner: Runner, theta: Parameters, x: Tensor, expected: Tensor) -> None:
    """A split is kept only if it gives the module's own outputs, with the rows in any order."""
    whole = runner.habits
    with suppress(Exception):  # whatever made-up rows cause; the unsplit module is known to run
        runner.adopt(replace(whole, is_split=True))
        features = torch.cat([runner.features(x[:1]), runner.features(x[1:])])
        with runner.precision():
            for rows in (list(range(len(x)))[::-1], [0]):
                if not _agree(runner.outputs(theta, features[rows]), expected[rows], runner):
                    break
            else:
                return
    runner.adopt(whole)


def _find_logits(runner: Runner, features: Tensor) -> None:
    """Notice a classifier that returns probabilities. Their logarithms are logits already."""
    habits, thetas = runner.habits, [shaken(runner, seed) for seed in range(2)]
    thetas += [{name: k * value for name, value in thetas[0].items()} for k in (-4, 4)]
    with Promotion(torch.float64, torch.device("cpu")):
        with Unsquashed(None) as counter:
            first = runner.outputs(thetas[0], features)
        if counter.calls:
            runner.adopt(replace(habits, squash=counter.calls))
            logits = runner.outputs(thetas[0], features)
            if any(_agree(p, first, runner) for p in (logits.softmax(1), logits.sigmoid())):
                return
            runner.adopt(habits)
        outputs = torch.cat([runner.outputs(theta, features) for theta in thetas])
    if outputs.shape[1] > 1 and (outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-4).all():
        runner.adopt(replace(habits, gives_probabilities=True))


def _agree(found: Tensor, expected: Tensor, runner: Runner) -> bool:
    if found.shape != expected.shape:
        return False
    size = float(expected.nan_to_num(0, 0, 0).abs().max())
    tolerance = size * (1e-4 if runner.habits.is_single else 1e-9)
    return torch.allclose(found.double(), expected.double(), 0, tolerance, equal_nan=True)
