"""Evaluation of bundles on a labelled directory, without a workspace."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from overflight.bundle.bundle import Bundle
from overflight.bundle.layout import DEFAULT_MODEL
from overflight.core.arrays import IGNORE, ImageArray, Mask
from overflight.core.class_map import build_class_lookup_table
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.files import hash_file, hash_values, write_json, write_text
from overflight.core.output_manifest import stage_output
from overflight.core.progress import map_with_progress
from overflight.core.scheme import Scheme, load_scheme
from overflight.data.image_decoding import format_image_size
from overflight.data.images import load_full_image
from overflight.data.jinja import render_template
from overflight.data.mask_coding import detect_and_log_encoding
from overflight.data.mask_files import check_same_grid
from overflight.data.masks import MaskEncoding, read_mask
from overflight.data.paths import escape_undecodable_bytes
from overflight.data.read_options import ReadOptions
from overflight.data.tables import write_csv
from overflight.evaluation.comparison import Comparison, ModelScores, format_estimate, format_metric_name
from overflight.evaluation.independence import select_independent_images
from overflight.evaluation.labelled_directory import LabelledImage, find_labelled_images
from overflight.evaluation.panels import render_mask_panels
from overflight.metrics.bootstrap import GroupBootstrap
from overflight.metrics.confusion import serialise_confusion
from overflight.metrics.stats import GroundTruth, SegmentationStats

_OUTPUT_FILENAMES = METRICS_FILENAME, COMPARISON_FILENAME, TABLE_FILENAME, REPORT_FILENAME = (
    "metrics.json",
    "comparison.json",
    "images.csv",
    "report.html",
)
_WORST_IMAGE_COUNT = 6


def evaluate(
    images: str | Path,
    masks: str | Path,
    classes: str | Path | Scheme,
    models: str | Path | Sequence[str | Path] | Mapping[str, str | Path] = DEFAULT_MODEL,
    out: str | Path | None = None,
    *,
    groups: str | Path | None = None,
    ensemble: bool = False,
    values: MaskEncoding | None = None,
    bands: tuple[int, ...] | None = None,
    scale: tuple[float, float] | Literal["auto"] | None = None,
    resolution: float | Literal["native"] | None = None,
) -> Comparison:
    """Score one or more models on labelled images, as `overflight evaluate` does.

    Args:
        images: A directory of images, or one file.
        masks: Their true masks, under the same relative names.
        classes: The masks' scheme: a built-in name, a YAML file or a `Scheme`.
        models: A bundle directory or `default`, a list of them, or a dictionary of them by display name.
        out: A directory for `metrics.json`, `comparison.json`, `images.csv` and `report.html`. None writes nothing.
        groups: A CSV file with the columns `id` and `group`. By default, overlapping images form a group.
        ensemble: Score each model's ensemble, and not its student.
        values: `source` or `indices`: the encoding of the masks' pixel values. By default detected as in `import`.
        bands: As for `map_imagery`.
        scale: As for `map_imagery`.
        resolution: As for `map_imagery`.

    Raises:
        InputError: A model or a table is invalid, a mask has no image, or no image can be scored.
    """
    scheme = classes if isinstance(classes, Scheme) else load_scheme(str(classes))
    if not isinstance(models, Mapping):
        models = {str(model): model for model in ([models] if isinstance(models, str | Path) else models)}
    if out and any(Path(out).resolve().is_relative_to(Path(path).resolve()) for path in (images, masks)):
        raise InputError(f"--out {out} is inside {images} or {masks}. Choose an output directory outside both.")
    options = ReadOptions(bands, scale, resolution)
    bundles = {name: Bundle(model, ensemble=ensemble, threads=1) for name, model in models.items()}
    for bundle in bundles.values():
        options.check_compatibility(bundle.manifest.bands, bundle.manifest.ground_resolution)
    samples, notes = find_labelled_images(Path(images), Path(masks), Path(groups) if groups else None)
    coding = values or detect_and_log_encoding(Path(masks), [sample.mask for sample in samples], scheme)
    scorer = _Scorer(scheme, coding, bundles, options)
    mapping_notes = scorer.describe_class_mappings()
    samples, selection_notes = select_independent_images(samples, bundles, options, has_groups=bool(groups))
    with stage_output(Path(out), "evaluate", _OUTPUT_FILENAMES) if out else nullcontext() as staging_directory:
        comparison = scorer.compare_models(samples, notes + selection_notes + mapping_notes)
        if staging_directory:
            _write_outputs(staging_directory, comparison, scorer.render_worst_images(samples, comparison))
    return comparison


@dataclass(frozen=True)
class _Scorer:
    scheme: Scheme
    coding: MaskEncoding
    bundles: dict[str, Bundle]
    options: ReadOptions

    def describe_class_mappings(self) -> list[str]:
        """Return a note on the class mapping of each model whose scheme differs from that of the masks."""
        notes = []
        for name, bundle in self.bundles.items():
            if set(bundle.scheme.names) != set(self.scheme.names):
                lookup_table = build_class_lookup_table(bundle.scheme, self.scheme)
                if (lookup_table == IGNORE).all():
                    raise InputError(
                        f"{name} predicts {', '.join(bundle.scheme.names)}, and --classes has none of them. "
                        "Check --model and --classes."
                    )
                target_names = ["a miss" if index == IGNORE else self.scheme.names[index] for index in lookup_table]
                pairs = ", ".join(
                    f"{source_name} as {target_name}"
                    for source_name, target_name in zip(bundle.scheme.names, target_names, strict=False)
                    if source_name != target_name
                )
                notes.append(
                    f"{name} has other classes than the masks" + (f", and is scored with {pairs}." if pairs else ".")
                )
        return notes

    def predict_masks(self, sample: LabelledImage) -> tuple[ImageArray, Mask, dict[str, Mask]]:
        """Return the image of `sample` at working resolution, its true mask, and each model's mask in `self.scheme`."""
        with prefix_input_errors(sample.mask):
            truth = read_mask(sample.mask, self.scheme, self.coding)
            check_same_grid(sample.mask, sample.image)
        masks = {}
        load_image = cache(partial(load_full_image, sample.image, options=self.options))
        for name, bundle in self.bundles.items():
            with prefix_input_errors(sample.image):
                image = load_image(bundle.manifest.input_spec)
            if image.source_shape != truth.shape:
                raise InputError(
                    f"{sample.mask} is {format_image_size(truth.shape)} and "
                    f"its image is {format_image_size(image.source_shape)}. "
                    "Save the mask at the image's size."
                )
            masks[name] = build_class_lookup_table(bundle.scheme, self.scheme)[
                image.upsample_to_source(bundle.segmenter.predict(image).mask)
            ]
        return image.pixels, truth, masks

    def compare_models(self, samples: list[LabelledImage], notes: list[str]) -> Comparison:
        """Score every model on those `samples` that all models can read. `notes` are copied to the result."""
        errors: dict[LabelledImage, str] = {}

        def score_image(grid: int, sample: LabelledImage) -> dict[str, SegmentationStats]:
            try:
                _, truth, masks = self.predict_masks(sample)
            except InputError as error:
                errors[sample] = str(error)
                return {}
            reference = GroundTruth(truth, self.scheme, grid)
            return {name: reference.compare_mask(mask) for name, mask in masks.items()}

        grid = GroupBootstrap([sample.group for sample in samples]).grid
        image_stats = [
            stats_by_model
            for stats_by_model in map_with_progress(partial(score_image, grid), samples, "Scoring")
            if stats_by_model
        ]
        scored_samples = [sample for sample in samples if sample not in errors]
        if not scored_samples:
            raise InputError(f"no image could be scored. The first of {len(samples)} errors: {errors[samples[0]]}")
        bootstrap = GroupBootstrap([sample.group for sample in scored_samples], grid=grid)
        models = {}
        for name, bundle in self.bundles.items():
            model_stats = [stats_by_model[name] for stats_by_model in image_stats]
            models[name] = ModelScores(
                bundle.origin(),
                model_stats,
                bootstrap.compute_scores(SegmentationStats.concatenate_units(model_stats), self.scheme),
            )
        return Comparison(
            scheme=self.scheme,
            images=[sample.name for sample in scored_samples],
            groups=[sample.group for sample in scored_samples],
            bootstrap=bootstrap,
            models=models,
            data_hash=hash_values(
                [(hash_file(sample.image), hash_file(sample.mask), sample.group) for sample in scored_samples]
            ),
            notes=notes,
            errors=[escape_undecodable_bytes(errors[sample]) for sample in samples if sample in errors],
        )

    def render_worst_images(self, samples: list[LabelledImage], comparison: Comparison) -> list[dict[str, Any]]:
        """Render panels for the `samples` with the highest error rate of any model in `comparison`."""
        error_rates = np.reshape(
            [row["error_rate"] for row in comparison.image_rows], (len(comparison.images), -1)
        ).max(axis=1)
        samples_by_name = {sample.name: sample for sample in samples}
        worst_images = []
        for index in np.argsort(-error_rates, kind="stable")[:_WORST_IMAGE_COUNT]:
            image, truth, masks = self.predict_masks(samples_by_name[comparison.images[index]])
            masks_by_caption = {"truth": truth} | {f"predicted by {name}": mask for name, mask in masks.items()}
            panels = render_mask_panels(image, masks_by_caption, self.scheme)
            worst_images.append({"id": comparison.images[index], "error_rate": error_rates[index], "panels": panels})
        return worst_images


def _write_outputs(output_directory: Path, comparison: Comparison, worst_images: list[dict[str, Any]]) -> None:
    models = comparison.models
    confusions = {name: serialise_confusion(model.matrix, comparison.scheme) for name, model in models.items()}
    write_json(output_directory / METRICS_FILENAME, comparison.metrics)
    details = {"format": 1, "groups": comparison.bootstrap.groups, "data_hash": comparison.data_hash}
    details |= {"models": {name: model.origin for name, model in models.items()}, "intervals": comparison.intervals}
    details |= {"differences": comparison.differences, "confusion": confusions, "left_out": comparison.errors}
    details |= {"verdicts": comparison.verdicts, "notes": comparison.notes}
    write_json(output_directory / COMPARISON_FILENAME, details)
    rows = comparison.image_rows
    write_csv(output_directory / TABLE_FILENAME, list(rows[0]), rows)
    resamples = {name: model.resamples for name, model in models.items()}
    page = render_template(
        "overflight.evaluation",
        "comparison.html",
        comparison=comparison,
        resamples=resamples,
        format_estimate=format_estimate,
        format_metric_name=format_metric_name,
        confusions=confusions,
        worst=worst_images,
    )
    write_text(output_directory / REPORT_FILENAME, page)
