"""What a run on new data takes over from an earlier one: its last draws, and its adaptation."""

import torch
from torch import Tensor

from ..model.joint import LogJoint
from ..results.fingerprint import layout
from ..results.posterior import Posterior
from ..results.runs import ChainRun
from ..results.snapshot import Snapshot
from ..samplers.driver import Chains


class WarmStart:
    """It needs neither the earlier model nor its data, so a file alone can give one."""

    def __init__(self, earlier: Posterior, joint: LogJoint) -> None:
        if not isinstance(earlier, Posterior):
            raise ValueError(f"warm_start must be a Posterior, not {type(earlier).__name__}.")
        run, saved = earlier._run, earlier._saved_run
        if type(run) is ChainRun:
            self._z, self.snapshot, latents = run.z, run.snapshot(), layout(run.joint)
        elif saved and saved["chains"]:
            self._z, latents = saved["z"], saved["model"]["latents"]
            self.snapshot = Snapshot(**saved["chains"]["snapshot"])
        else:
            raise ValueError(
                "warm_start needs Markov chains from pp.sample or pp.Posterior.load. This "
                "Posterior is of another method or of an estimator, or it was pickled."
            )
        if latents != layout(joint):
            raise ValueError(
                f"warm_start needs the same latent sites in the same shapes. They were "
                f"{dict(latents)}, and are now {dict(layout(joint))}."
            )

    def starts(self, chains: int) -> Tensor:
        """The last draw of each chain; for further chains, earlier draws."""
        count, draws = self._z.shape[:2]
        order, turns = torch.arange(chains), -(-chains // count)
        return self._z[order % count, draws - 1 - order // count * draws // turns]

    def hand_over(self, chains: Chains) -> None:
        name = type(chains.sampler).__name__
        if not self.snapshot.is_of(chains.sampler):
            raise ValueError(
                f"warm_start was drawn by {self.snapshot.sampler['name']}, whose adaptation is of "
                f"no use to {name}. Pass the same method."
            )
        if not chains.sampler.adapted:
            raise ValueError(
                f"{name} has no adaptation for warm_start to take over. Name the fields of its "
                "state that warm-up learns in its `adapted`."
            )
        self.snapshot.hand_over(chains)
