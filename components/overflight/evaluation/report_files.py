"""The files of a training report, and the section that is added to its page when the model is registered."""

from pathlib import Path
from typing import Any

from overflight.core.files import write_text
from overflight.data.jinja import render_template

REPORT_FILENAME = "report.html"
UNREGISTERED_REPORT_FILENAME = ".unregistered.html"
"""The page as `evaluate` wrote it. DVC caches this copy, since `REPORT_FILENAME` gains a version and a run."""
METRICS_FILENAME = "metrics.json"
SCORES_FILENAME = "scores.json"
HEADLINE_FILENAME = "headline.json"
RESAMPLES_FILENAME = "test-resamples.json"
IOU_PLOT_FILENAME = "iou.json"
CURVES_PLOT_FILENAME = "curves.json"
OVERLAYS_DIRECTORY = "overlays"
CACHED_NAMES = (
    UNREGISTERED_REPORT_FILENAME,
    METRICS_FILENAME,
    SCORES_FILENAME,
    HEADLINE_FILENAME,
    RESAMPLES_FILENAME,
    IOU_PLOT_FILENAME,
    CURVES_PLOT_FILENAME,
    OVERLAYS_DIRECTORY,
)
REGISTRATION_PLACEHOLDER = '<p id="registration">This model has not been registered.</p>'


def add_registration(report_directory: Path, **context: Any) -> None:
    """Write the page in `report_directory` with a section that `registration.html` renders from `context`."""
    section = render_template("overflight.evaluation", "registration.html", **context)
    page = (report_directory / UNREGISTERED_REPORT_FILENAME).read_text(encoding="utf-8")
    write_text(report_directory / REPORT_FILENAME, page.replace(REGISTRATION_PLACEHOLDER, section, 1))
