"""Promotion to the alias `champion`, after comparisons with the champion and with the starting model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mlflow import MlflowClient

from overflight.bundle.bundle import Bundle
from overflight.bundle.layout import MANIFEST_FILENAME, resolve_bundle_directory
from overflight.bundle.manifest import BundleManifest, read_manifest
from overflight.core.files import hash_file
from overflight.datasets.auxiliary import AuxiliaryDataset
from overflight.datasets.dataset import load_dataset
from overflight.datasets.prepare import PrepareSettings
from overflight.evaluation.auxiliary_scores import compute_weighted_miou
from overflight.evaluation.promotion import (
    PromoteSettings,
    find_rejection_reason,
    score_auxiliary_validation_set,
    score_validation_set,
)
from overflight_flows.tracking.registry import download_bundle, register_bundle
from overflight_flows.tracking.runs import RunSpec, open_run
from overflight_flows.tracking.store import open_experiment
from overflight_flows.workspace import DatasetPaths

CHAMPION_ALIAS = "champion"
_VERDICT_TAG = "verdict"

Scores = dict[str, Any]
"""`miou`, and `iou` by class name, on the validation set."""


@dataclass(frozen=True)
class StartComparison:
    """The scores of a fine-tuned model and of the model that it started from."""

    path: str
    """The value of the member's key `start`."""
    labels: list[str]
    """The classes of the user's own labels, if the starting model completed them."""
    baseline: Scores
    candidate: Scores


@dataclass(frozen=True)
class Candidate:
    """The bundle of the dataset at `paths`, as a candidate for `champion`."""

    paths: DatasetPaths
    settings: PromoteSettings
    auxiliary_datasets: Sequence[AuxiliaryDataset] = ()
    start: str | None = None
    """The bundle that training started from: a directory, or `default`."""

    @cached_property
    def manifest(self) -> BundleManifest:
        return read_manifest(self.paths.bundle)

    @cached_property
    def scores(self) -> Scores:
        if self.settings.labels:
            return self._score_bundle(Bundle(self.paths.bundle, threads=1))
        scores = self.manifest.scores["val"]
        return self._add_auxiliary_scores(
            scores, [scores["sets"][dataset.name]["miou"] for dataset in self.auxiliary_datasets]
        )

    @cached_property
    def start_comparison(self) -> StartComparison | None:
        if not self.start:
            return None
        baseline = self._score_bundle(Bundle(self.start, threads=1))
        return StartComparison(self.start, list(self.settings.labels), baseline, self.scores)

    def promote_if_better(self, client: MlflowClient, version: str, example: bytes) -> str:
        """Give `version` the alias `champion` if it beats the champion and the starting model. Return the verdict.

        Each version is compared only once, so a manual rollback persists. If there is no champion and the starting
        model is better, that model is registered, with the encoded image `example`, and becomes the champion.
        """
        name = self.paths.name
        if verdict := client.get_model_version(name, version).tags.get(_VERDICT_TAG):
            return str(verdict)
        champion = client.get_registered_model(name).aliases.get(CHAMPION_ALIAS)
        if (comparison := self.start_comparison) and (reason := self._find_rejection_reason(comparison.baseline)):
            if not champion:
                champion = self._register_start(client, comparison, example)
                client.set_registered_model_alias(name, CHAMPION_ALIAS, champion)
                champion = f"{champion}, which is that model"
            verdict = f"It is no better than the starting model: {reason}. The champion is version {champion}."
        elif champion and str(champion) != version and (reason := self._compare_version(client, champion)):
            verdict = f"It did not replace version {champion} as champion: {reason}."
        else:
            client.set_registered_model_alias(name, CHAMPION_ALIAS, version)
            verdict = "It became the champion."
        client.set_model_version_tag(name, version, _VERDICT_TAG, verdict)
        return verdict

    def _register_start(self, client: MlflowClient, comparison: StartComparison, example: bytes) -> str:
        name, directory = self.paths.name, resolve_bundle_directory(comparison.path)
        bundle_hash = hash_file(directory / MANIFEST_FILENAME)
        spec = RunSpec(
            "starting model", bundle_hash, {"start": comparison.path}, {name: read_manifest(directory).data_hash}
        )
        with open_run(open_experiment(self.paths.workspace.state, name), spec) as run:
            run.log_scores({"val": comparison.baseline})
            version = register_bundle(run, name, directory, bundle_hash, example)
        client.set_model_version_tag(name, version, _VERDICT_TAG, "It is the model that training started from.")
        return version

    def _compare_version(self, client: MlflowClient, version: str) -> str | None:
        """Return why the candidate does not beat the registered `version`, or None if it does."""
        with download_bundle(client.get_model_version(self.paths.name, version)) as directory:
            bundle = Bundle(directory, threads=1)
            bands, manifest = self.manifest.bands, bundle.manifest
            if (manifest.bands.count, manifest.bands.dtype) != (bands.count, bands.dtype):
                return (
                    "the two models take different bands, so they cannot "
                    f"be compared; set the alias '{CHAMPION_ALIAS}' by hand"
                )
            same_val = manifest.scores.get("val_hash") == self.manifest.scores["val_hash"]
            stored_scores = manifest.scores["val"] if same_val and not self.settings.labels else None
            reason = self._find_rejection_reason(self._score_bundle(bundle, primary_scores=stored_scores))
        return f"{reason}, when the champion is scored on the current val" if reason and not same_val else reason

    def _find_rejection_reason(self, baseline: Scores) -> str | None:
        return find_rejection_reason(self.scores, baseline, self.manifest.scheme, self.settings)

    def _score_bundle(self, bundle: Bundle, primary_scores: Scores | None = None) -> Scores:
        """Score `bundle` on the validation sets. `primary_scores`, if known, are those on the primary dataset."""
        scores = primary_scores or score_validation_set(
            bundle, load_dataset(self.paths.data), self.settings, self._get_max_side(bundle.manifest)
        )
        auxiliary_mious = [
            score_auxiliary_validation_set(bundle, dataset, self.paths.workspace.get_dataset_paths(dataset.name).data)
            for dataset in self.auxiliary_datasets
        ]
        return self._add_auxiliary_scores(scores, auxiliary_mious)

    def _get_max_side(self, manifest: BundleManifest) -> int | None:
        """Return the size in pixels at which the dataset's images have the resolution that `manifest` expects."""
        max_side = self.paths.load_section(PrepareSettings, "prepare").max_side
        if max_side and manifest.ground_resolution and self.manifest.ground_resolution:
            return round(max_side * self.manifest.ground_resolution / manifest.ground_resolution)
        # A fine-tuned model keeps the frame size of its starting model, whatever the size of the dataset's images.
        return max_side if self.start else manifest.max_side

    def _add_auxiliary_scores(self, scores: Scores, auxiliary_mious: list[float | None]) -> Scores:
        miou = compute_weighted_miou(scores["miou"], self.auxiliary_datasets, auxiliary_mious)
        return {"miou": miou, "iou": scores["iou"]}
