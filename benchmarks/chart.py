"""The chart of docs/performance.md."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_OWN, _DECODING = "#146eeb", "#c4c9d0"


def draw_costs(costs: Mapping[str, tuple[float, float]], path: Path) -> None:
    """For each case, the CPU ms a tile of its decoding and of the whole."""
    names = list(costs)
    decoding = [own for own, _ in costs.values()]
    rest = [whole - own for own, whole in costs.values()]
    tiled = costs["tiled"][1]
    edge = max(3 * tiled, *rest) * 1.15

    figure = Figure((8, 0.3 * len(names) + 1.2), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, rest, color=_OWN, label="all but decoding")
    axes.barh(names, decoding, left=rest, color=_DECODING, label="GDAL's decoding")
    axes.axvline(2 * tiled, color="black", linestyle=":", label="twice the tiled case")
    for place, (_, whole) in enumerate(costs.values()):
        if whole > edge:
            axes.text(edge, place, f"{whole:.0f} in all ", ha="right", va="center")
    axes.set(xlim=(0, edge), xlabel="CPU milliseconds a tile")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "swath"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
