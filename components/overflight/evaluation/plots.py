"""Matplotlib plots of predictions, scores and training, for notebooks and for the training report.

Each function draws on `ax`, or on new axes if `ax` is None, and returns the axes.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from overflight.bundle.bundle import Bundle
from overflight.calibration.search import SearchStep
from overflight.core.arrays import ImageArray, Mask
from overflight.core.scheme import Scheme
from overflight.evaluation.comparison import Comparison
from overflight.inference.member import MemberRecord, extract_loss_curve
from overflight.metrics.confusion import normalise_rows
from overflight.ops.draw import draw_overlay

_OVERLAY_SIZE_PX = 1024
_LINE_STYLES = ("-", "--", ":")


def _ensure_axes(ax: Axes | None) -> Axes:
    if ax:
        return ax
    from matplotlib import pyplot  # Importing it selects a GUI backend, which a report does not need.

    return pyplot.subplots(layout="constrained")[1]


def _escape_mathtext(name: str) -> str:
    """Escape `$` in `name`, so that Matplotlib does not parse it as a formula."""
    return name.replace("$", r"\$")


def _add_legend(ax: Axes, handles: Sequence[object] = ()) -> None:
    handles = handles or ax.get_legend_handles_labels()[0]
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, ncols=-(-len(handles) // 14))


def plot_prediction(photo: ImageArray, mask: Mask, scheme: Scheme, ax: Axes | None = None) -> Axes:
    """Draw `mask` over `photo` in the colours of `scheme`, with a legend of the classes present."""
    ax = _ensure_axes(ax)
    ax.imshow(draw_overlay(photo, mask, scheme.palette, _OVERLAY_SIZE_PX))
    ax.set_axis_off()
    present_classes = [class_spec for index, class_spec in enumerate(scheme.classes) if index in mask]
    _add_legend(
        ax, [Patch(color=class_spec.colour, label=_escape_mathtext(class_spec.name)) for class_spec in present_classes]
    )
    return ax


def plot_iou(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Draw the mIoU and class IoUs of each model in `comparison` as bars, with 95% intervals."""
    ax = _ensure_axes(ax)
    keys = ["miou", *(f"iou {name}" for name in comparison.scheme.names)]
    height = 0.8 / len(comparison.models)
    for index, (name, model) in enumerate(comparison.models.items()):
        values = np.array([model.resamples[key][0] for key in keys])
        intervals = np.array([comparison.bootstrap.interval(model.resamples[key]) or (np.nan, np.nan) for key in keys])
        positions = np.arange(len(keys)) - 0.4 + (index + 0.5) * height
        ax.barh(positions, 100 * values, height, xerr=100 * np.abs(intervals.T - values), label=_escape_mathtext(name))
    ax.set_yticks(range(len(keys)), ["mIoU", *map(_escape_mathtext, comparison.scheme.names)])
    ax.set(xlabel="IoU, %", ylim=(len(keys) - 0.5, -0.5))
    _add_legend(ax)
    return ax


def plot_confusion(comparison: Comparison, model: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the confusion matrix of `model`, by default the first in `comparison`, in percent of each true class."""
    ax = _ensure_axes(ax)
    fractions = normalise_rows(comparison.models[model or next(iter(comparison.models))].matrix)[:, :-1]
    ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), fraction in np.ndenumerate(fractions):
        ax.text(
            column, row, f"{100 * fraction:.0f}", ha="center", va="center", color="white" if fraction > 0.5 else "black"
        )
    names = list(map(_escape_mathtext, comparison.scheme.names))
    ax.set_xticks(range(len(names)), names, rotation=45, ha="right")
    ax.set_yticks(range(len(names)), names)
    ax.set(xlabel="predicted", ylabel="true")
    return ax


def plot_curves(bundle: Bundle, curve: Literal["loss", "val"] = "val", ax: Axes | None = None) -> Axes:
    """Draw the training loss (`curve="loss"`) or validation mIoU (`curve="val"`) of each network in `bundle`."""
    manifest = bundle.manifest
    members = (manifest.ensemble.members if manifest.ensemble else {}) | manifest.student.members
    return draw_curves({name: member.record for name, member in members.items()}, curve, _ensure_axes(ax))


def draw_curves(records: Mapping[str, MemberRecord], curve: Literal["loss", "val"], ax: Axes) -> Axes:
    """Draw the training loss or the validation mIoU, as `curve` selects, for each network in `records`."""
    for index, (name, record) in enumerate(records.items()):
        scores = [(epoch["step"], 100 * epoch["val_miou"]) for epoch in record.history]
        points = np.reshape(extract_loss_curve(record.history) if curve == "loss" else scores, (-1, 2))
        ax.plot(
            *points.T, _LINE_STYLES[index // 10 % 3], marker="o" if curve == "val" else "", markersize=3, label=name
        )
    ax.set(xlabel="step", ylabel="training loss" if curve == "loss" else "val mIoU, or a specialist's IoU, %")
    _add_legend(ax)
    return ax


def draw_search_steps(steps: Sequence[SearchStep], ax: Axes) -> Axes:
    """Draw the validation gain in mIoU and connectivity of each of `steps`, and shade the accepted ones."""
    positions = np.arange(1, len(steps) + 1)
    for position in positions[[step.kept for step in steps]]:
        ax.axvspan(position - 0.5, position + 0.5, color="#e3e8ee", linewidth=0)
    bars = [
        ax.bar(positions - 0.2, [100 * step.miou_gain for step in steps], 0.4, label="mIoU"),
        ax.bar(positions + 0.2, [100 * step.connectivity_gain for step in steps], 0.4, label="connectivity"),
    ]
    ax.axhline(0, color="black", linewidth=0.6)
    ax.set(xlabel="step", ylabel="gain, points", xticks=positions[:: len(steps) // 25 + 1])
    _add_legend(ax, [*bars, Patch(color="#e3e8ee", label="step was kept")])
    return ax


def render_svg(draw: Callable[[Axes], Axes]) -> str:
    """Return the plot of `draw` as a deterministic `svg` element whose labels are text."""
    figure = Figure((9, 3.2), layout="constrained")
    draw(figure.add_subplot())
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "overflight"}):
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]
