"""A few made-up rows with one member's outputs, which show whether a process has changed."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from ppmodels.inference.errors import held_warnings
from ppmodels.process.contract import Process, in_float64
from ppmodels.process.sizes import Sizes
from ppmodels.saving.errors import WrongProcess

_STEPS = 6
_ROUNDING = 1e-6  # about eight of float32's last places


def probe(
    outputs: Callable[[Tensor], Tensor], sizes: Sizes, lookalikes: Tensor | None
) -> dict[str, Tensor] | None:
    """None if the head takes none of the rows, as can happen with a `prepare` of the user's."""

    def tried(x: Tensor) -> dict[str, Tensor] | None:
        with suppress(Exception):
            return {"x": x, "outputs": _quietly(outputs, x)}
        return None

    if lookalikes is not None:
        found = tried(lookalikes) or tried(lookalikes[[bool(tried(x[None])) for x in lookalikes]])
        if found and len(found["x"]):
            return found
    rows = _made_up_rows(sizes)
    return next(filter(None, map(tried, (rows, rows[-2:], rows[-2:].long(), rows[-1:]))), None)


def check_process(
    process: Process,
    sizes: Sizes,
    samples: Mapping[str, Tensor],
    outputs: Callable[..., Tensor],
    saved: Mapping[str, Tensor] | None,
) -> None:
    """`outputs(x, rounded)` passes what is computed in float32 through `rounded`."""
    name = type(process).__name__
    try:
        with in_float64(seed=0):
            trace = prune_subsample_sites(poutine.trace(process.prior).get_trace(sizes))
    except Exception as error:
        raise WrongProcess(f"the prior of {name} fails for its {sizes}: {error}") from error
    nodes: Any = trace.nodes
    sites = {site: tuple(nodes[site]["value"].shape) for site in trace.stochastic_nodes}
    drawn = {site: tuple(values.shape[2:]) for site, values in samples.items()}
    for site in sites | {site: None for site in drawn if site not in nodes}:
        if sites.get(site) != drawn.get(site):
            raise WrongProcess(
                f"the site {site!r} is {_shaped(drawn.get(site))} in the file, but "
                f"{_shaped(sites.get(site))} in the prior of {name}."
            )
    if saved is None:
        return
    try:
        found = _quietly(outputs, saved["x"])
        slack = _rounding_error(outputs, saved["x"], found) if process.takes_arrays else 0.0
    except Exception as error:
        raise WrongProcess(f"{name} fails on rows that the saved process took: {error}") from error
    # Loose enough for another processor's rounding of float32 constants, or of frozen layers.
    rtol, atol = (1e-4, 1e-4) if process.takes_arrays else (1e-5, 1e-6)
    if found.shape != saved["outputs"].shape or not torch.allclose(
        found, saved["outputs"], rtol, atol + slack, equal_nan=True
    ):
        raise WrongProcess(
            f"{name} does not predict what the saved process did from the same parameters, so its "
            "code or one of its settings has changed."
        )


def _rounding_error(outputs: Callable[..., Tensor], x: Tensor, exact: Tensor) -> float:
    """How far float32 may move the outputs, which is far if the data vary little for their size."""
    generator = torch.Generator().manual_seed(0)

    def rounded(values: Tensor) -> Tensor:
        noise = torch.randn(values.shape, generator=generator, dtype=torch.float64)
        return (values * (1 + _ROUNDING * noise)).to(values.dtype)

    with held_warnings():
        return float((outputs(x, rounded) - exact).nan_to_num(0, 0, 0).abs().max())


def _shaped(shape: tuple[int, ...] | None) -> str:
    return "absent" if shape is None else f"of shape {shape}"


def _quietly(outputs: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with held_warnings():  # about rows that are not the user's
        return outputs(x)


def _made_up_rows(sizes: Sizes) -> Tensor:
    """Signed numbers, fractions, counts and bits: some of them suit a head of any support."""
    generator = np.random.default_rng(0)
    steps = () if sizes.steps is None else (min(sizes.steps, _STEPS),)
    shape = sizes.shape or (*steps, sizes.inputs)
    if sizes.symbols:
        rows = generator.integers(sizes.symbols, size=(4, *shape))
    else:
        reals = generator.normal(size=shape), generator.uniform(size=shape)
        rows = np.stack(
            [*reals, generator.integers(1, 4, shape), generator.integers(2, size=shape)]
        )
    if sizes.steps is not None:
        rows = np.concatenate([rows, np.ones_like(rows[..., :1])], -1)  # the mask
    return torch.from_numpy(rows)
