"""Draw the README's picture, from simulated data: python docs/boundaries.py"""

from pathlib import Path

from matplotlib.figure import Figure
from sklearn.datasets import make_moons

import ppmodels as pp

X, y = make_moons(80, noise=0.25, random_state=0)
single = pp.Classifier(pp.Network(), method="map", random_state=0).fit(X, y)
committee = pp.Classifier(pp.Network(), random_state=0).fit(X, y)

figure = Figure(figsize=(12, 3.5), layout="constrained")
for ax in pp.plots.boundaries(single, committee, X, y, axes=figure.subplots(1, 3)):
    ax.set(xlabel="", ylabel="", xticks=[], yticks=[])
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100, pil_kwargs={"optimize": True})
