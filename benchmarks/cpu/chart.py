"""Draws the speed-ups as bars."""

import matplotlib
from matplotlib.figure import Figure


def draw(speedups, path):
    figure = Figure(figsize=(7, 0.26 * len(speedups) + 0.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([" ".join(case) for case in speedups], list(speedups.values()), color="#3b6ea5")
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="#444", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed relative to the fastest peer, f32")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
