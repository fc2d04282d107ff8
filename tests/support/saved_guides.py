"""Write a small guide with every kind of part, and its answers, for tests/compatibility.

python tests/support/saved_guides.py tests/compatibility/RELEASE/guides
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import pyro
import pyro.distributions as dist
import torch

import ppmodels as pp

CAUSES, EFFECTS = ["level", "kind", "count", "share", "part"], ["rows", "series", "label"]


def model():
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    kind = pyro.sample("kind", dist.Categorical(torch.tensor([0.5, 0.0, 0.5])))
    count = pyro.sample("count", dist.Poisson(4.0))
    share = pyro.sample("share", dist.Dirichlet(torch.ones(2)))
    part = pyro.sample("part", dist.Uniform(0.0, share[0]))
    pyro.sample("rows", dist.Normal(level, 0.2 + part).expand([6]).to_event(1))
    pyro.sample("series", dist.Normal(count * torch.arange(42.0).sin(), 1.0 + kind).to_event(1))
    pyro.sample("label", dist.Categorical(logits=kind * torch.arange(3.0)))


def main(folder):
    small = {"MEMBERS": 8, "HIDDEN": (2, 2)}
    with (
        patch.multiple("ppmodels.inversion.factors", **small),
        patch("ppmodels.inversion.effects._REMEMBERED", 40),
    ):
        guide = pp.invert(model, causes=CAUSES, effects=EFFECTS, rows=200, progress=False)
    for factor in (each for own in guide._chain.factors.values() for each in own):
        factor.members.update({name: x[:2] for name, x in factor.members.items()})
    pairs = pyro.infer.Predictive(model, num_samples=4)()
    pairs = {name: x.tolist() for name, x in pairs.items()}
    folder.mkdir(parents=True, exist_ok=True)
    guide.save(folder / "mixed.safetensors")
    kept = {"pairs": pairs, "log_q": guide.log_prob(pairs, pairs).tolist()}
    (folder / "mixed.json").write_text(json.dumps(kept))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
