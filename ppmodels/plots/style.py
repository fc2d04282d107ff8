"""What every plot shares: Okabe and Ito's colours, new axes, and users' words as plain text."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
BLUE, ORANGE, VERMILION = COLOURS[0], COLOURS[1], COLOURS[5]
GREY = "#BBBBBB"
MARKERS = "osD^vPX"
_LEGEND: dict[str, Any] = {
    "loc": "best",
    "fontsize": "small",
    "title_fontsize": "small",
    "framealpha": 0.85,
    "edgecolor": "none",
}

_MORE_COLOURS = ["#332288", "#882255", "#999933"]  # Paul Tol's, which are as safe


def axes(ax: "Axes | None") -> "Axes":
    """`ax`, or else the axes of a new figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # only now, since pyplot chooses a back end

    return pyplot.subplots(layout="constrained")[1]


def plain(label: object, longest: int = 40) -> str:
    """A user's name or label, on one short line, in a form that matplotlib shows as it is."""
    text = "".join(c if c.isprintable() else " " for c in str(label))
    if len(text) > longest:
        half = longest // 2
        text = f"{text[:half]}…{text[1 - half :]}"
    # A legend leaves out whatever starts with an underscore, so a zero-width space goes first.
    return "\u200b" * text.startswith("_") + text.replace("$", r"\$")


def series_style(index: int) -> dict[str, Any]:
    """A colour and a marker. The first 70 pairs differ."""
    colours = COLOURS + _MORE_COLOURS
    return {"color": colours[index % len(colours)], "marker": MARKERS[index % len(MARKERS)]}


def method_style(name: str, index: int = 0) -> dict[str, Any]:
    """A method's colour and marker, the same in every plot. Others, such as baselines, are grey."""
    from ppmodels.estimators.methods import METHODS

    if name in METHODS:
        return series_style(list(METHODS).index(name))
    return {"color": "0.45", "marker": "x+1234"[index % 6]}


def method_title(name: str) -> str:
    from ppmodels.estimators.methods import METHODS

    return METHODS[name].title if name in METHODS else plain(name)


def distinct_styles(methods: list[str]) -> list[dict[str, Any]]:
    """The methods' own styles, unless two curves would then look alike."""
    if len(set(methods)) < len(methods):
        return [series_style(k) for k in range(len(methods))]
    return [method_style(name, k) for k, name in enumerate(methods)]


def legend(ax: "Axes", **options: Any) -> None:
    ax.legend(**_LEGEND | options)


def legend_above(ax: "Axes", columns: int, low: float, high: float) -> None:
    """A legend with room of its own, above data that reach from `low` up to `high`."""
    ax.update_datalim([(0, high + 0.16 * (high - low))], updatex=False)
    ax.autoscale_view(scalex=False)
    legend(ax, ncols=columns, columnspacing=1.2, loc="upper left")
