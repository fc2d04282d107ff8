"""What every plot shares: Okabe and Ito's colours, new axes, and users' words as plain text."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION, YELLOW = COLOURS
GREY = "#BBBBBB"
MARKERS = "osD^vPX"

_METHODS = ["committee", "map", "laplace", "ensemble", "variational", "early_stopping"]
_LONGEST_LABEL = 40


def axes(ax: "Axes | None") -> "Axes":
    """`ax`, or else the axes of a new figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # only now, since pyplot chooses a back end

    return pyplot.subplots(layout="constrained")[1]


def plain(label: object) -> str:
    """A user's name or label, on one short line, in a form that matplotlib shows as it is."""
    text = "".join(c if c.isprintable() else " " for c in str(label))
    if len(text) > _LONGEST_LABEL:
        half = _LONGEST_LABEL // 2
        text = f"{text[:half]}…{text[1 - half :]}"
    # A legend leaves out whatever starts with an underscore, so a zero-width space goes first.
    return "\u200b" * text.startswith("_") + text.replace("$", r"\$")


def series_style(index: int) -> dict[str, Any]:
    """A colour and a marker. The first 49 pairs differ."""
    turn, place = divmod(index, len(COLOURS))
    return {"color": COLOURS[place], "marker": MARKERS[(place + turn) % len(MARKERS)]}


def method_style(name: str, index: int = 0) -> dict[str, Any]:
    """A method's colour and marker, the same in every plot. Others, such as baselines, are grey."""
    if name in _METHODS:
        return series_style(_METHODS.index(name))
    return {"color": "0.45", "marker": "x+1234"[index % 6]}
