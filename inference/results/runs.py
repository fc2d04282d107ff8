"""What a method hands back: unconstrained draws, what is known of them, and a way to get more."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import psutil
import torch
from torch import Tensor

from ..model.batching import map_rows, pruned
from ..model.joint import LogJoint
from ..model.sites import is_deterministic
from ..parallel.progress import progress_bar
from ..samplers.driver import Chains
from .convergence import judge_mixing, judge_movement
from .predictive import in_pyros_dtype
from .snapshot import SavedChains, Snapshot

Judgement = tuple[dict[str, Any], list[str]]  # diagnostics, and advice for each doubt

_LONGER = (
    "Raise num_warmup and num_samples. If that does not help, the posterior may have several "
    "modes (try method='smc') or need to be written another way."
)
_MOST_DRAWS = 10**12  # of one chain: weeks, even at a microsecond each
# Chains wait for each other at the end of a block of draws, and Ctrl-C loses the last block.
_BLOCK_SECONDS, _BLOCK_DRAWS = 1.0, 100


def check_size(joint: LogJoint, chains: int, draws: int, thin: int = 1, warmup: int = 0) -> None:
    """Refuse a run that this machine could not hold, or would never finish."""
    chains, draws, thin = int(chains), int(draws), int(thin)  # NumPy's integers overflow
    derived = sum(site["value"].numel() for site in joint.sites.values() if is_deterministic(site))
    each_draw = 2 * joint.size + derived + 8  # unconstrained, constrained, and the statistics
    each_chain = 40 * joint.size + 256  # a sampler's state, and its random generators
    needed, memory = 8 * chains * (draws * each_draw + each_chain), psutil.virtual_memory().total
    if needed > memory:
        raise ValueError(
            f"num_chains={chains:,} and num_samples={draws:,} would need {needed // 10**9:,} GB "
            f"of memory for this model, and the machine has {memory // 10**9:,}. Ask for fewer."
        )
    if (total := int(warmup) + draws * thin) > _MOST_DRAWS:
        raise ValueError(
            f"num_warmup + num_samples × thin is {total:,} draws a chain, which would never "
            f"finish. The limit is {_MOST_DRAWS:,}."
        )


@dataclass(frozen=True)
class Run:
    """A subclass overrides `extended` if it can go on, and `judge` if its draws need judging."""

    joint: LogJoint
    z: Tensor  # (chain, draw, size), on the CPU
    backend: str
    statistics: dict[str, Tensor] = field(default_factory=dict)  # each (chain, draw)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    log_evidence: float | None = None
    log_evidence_error: float | None = None

    def samples(self) -> dict[str, Tensor]:
        joint = self.joint
        is_plain = not (joint.enumerates or any(map(is_deterministic, joint.sites.values())))
        # An eager model may have deterministic sites in some draws only.
        values_at = joint.latent_values if is_plain and self.backend != "eager" else joint.constrain
        values = map_rows(pruned(values_at, self.z[0, 0]), self.z.flatten(0, 1))
        return in_pyros_dtype(joint, self.over_draws(values))

    def judge(self, samples: dict[str, Tensor]) -> Judgement:
        """What the draws show, beyond the `diagnostics` and `advice` that the method gave."""
        return {}, []

    def extended(self, draws: int) -> Self:
        """This run with so many more draws in each chain. This one is left as it is."""
        raise ValueError("This method has no chains that could go on. Run it again instead.")

    def thinned(self, step: int) -> Self:
        return replace(self, z=every(step, self.z), statistics=every(step, self.statistics))

    def over_draws(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: x.unflatten(0, (len(self.z), -1)) for name, x in values.items()}

    def judge_mixing(self, samples: dict[str, Tensor], remedy: str) -> Judgement:
        return judge_mixing(self.joint, self.z, {k: samples[k] for k in self.joint.latents}, remedy)


class ExactRun(Run):
    """Every draw is empty. `Posterior.discrete` then draws the latents independently."""

    def extended(self, draws: int) -> Self:
        return replace(self, z=self.z.new_empty(len(self.z), self.z.shape[1] + draws, 0))


def every(step: int, draws: Any) -> Any:
    """Every `step`-th draw of a tensor of shape (chain, draw, ...), or of each in a dict."""
    if isinstance(draws, dict):
        return {name: every(step, x) for name, x in draws.items()}
    return draws[:, step - 1 :: step].clone()


def _concatenated(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts], 1) for name in parts[-1]}


class _Block(NamedTuple):
    records: dict[str, Tensor]
    chains: Chains | None = None  # as they stood after it, if it is the last


@dataclass(frozen=True, kw_only=True)
class ChainRun(Run):
    """The draws of Markov chains, and the chains as they stopped."""

    chains: Any  # `Chains`, or what stands in for them until it is forked
    thin: int = 1
    made: int = 0  # draws a chain since the warm-up, kept or not
    progress: bool = False

    def extended(
        self, draws: int, watch: Callable[[Callable[[], Self]], None] | None = None
    ) -> Self:
        """Ctrl-C ends it early, with "interrupted" among its diagnostics, once it has a new draw.

        After each block but the last, `watch` is given a function that makes the run so far.
        """
        blocks: list[_Block] = []
        chains, done, size = self.chains, 0, 1
        try:
            with progress_bar("sampling", draws * self.thin, self.progress) as bar:
                while done < draws:
                    chains, started = chains.fork(), time.perf_counter()
                    chains.bar = bar
                    records = chains.run(size, self.thin, ("position", *chains.sampler.statistics))
                    records = {name: x.cpu() for name, x in records.items()}
                    # One assignment, so that the draws and the chains always belong together.
                    blocks = [*(_Block(x.records) for x in blocks), _Block(records, chains)]
                    done, pace = done + size, size / (time.perf_counter() - started)
                    least = min(done // 4, _BLOCK_DRAWS // self.thin)
                    size = min(max(int(pace * _BLOCK_SECONDS), least, 1), draws - done)
                    if watch and size:
                        watch(partial(self._joined, blocks))
        except KeyboardInterrupt:
            if not blocks:
                raise
            return self._joined(blocks, interrupted=True)
        return self._joined(blocks)

    def _joined(self, blocks: list[_Block], **found: Any) -> Self:
        parts = [block.records for block in blocks]
        made = self.made + self.thin * sum(part["position"].shape[1] for part in parts)
        if centring := blocks[-1].chains.centring:  # type: ignore[union-attr]
            parts = [centring.to_model(_concatenated(parts))]
        parts = [{"position": self.z, **self.statistics}, *parts] if self.made else parts
        joined = _concatenated(parts)
        found = {k: x for k, x in self.diagnostics.items() if k != "interrupted"} | found
        z, chains = joined.pop("position"), blocks[-1].chains
        if chains and "gradients" in found:  # the chains of a loaded run count from 0
            found["gradients"] += chains.gradients - getattr(self.chains, "gradients", 0)
        return replace(self, z=z, statistics=joined, diagnostics=found, chains=chains, made=made)

    def snapshot(self) -> Snapshot:
        is_saved = isinstance(self.chains, SavedChains)
        return self.chains.snapshot if is_saved else Snapshot.of(self.chains)

    def thinned(self, step: int) -> Self:
        return replace(super().thinned(step), thin=self.thin * step)

    def judge(self, samples: dict[str, Tensor]) -> Judgement:
        found, advice = self.judge_mixing(samples, _LONGER)
        more, further = self.judge_steps()
        return found | more, further + advice

    def judge_steps(self) -> Judgement:
        """Whether the chains moved, and what their sampler saw on the way."""
        found, advice = judge_movement(self.z)
        more, further = self.chains.sampler.diagnose(self.chains.state, self.made)
        return found | more, advice + further
