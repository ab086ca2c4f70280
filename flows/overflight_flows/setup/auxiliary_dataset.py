"""`import --for`: adding an auxiliary dataset to a primary dataset."""

import json
from dataclasses import dataclass
from typing import Self

from overflight.core.class_map import ClassMap, WaterType
from overflight.core.errors import InputError, prefix_input_errors
from overflight.core.scheme import Scheme
from overflight.data.bands import Bands
from overflight.data.image_decoding import read_oriented_shape
from overflight.data.paths import sample_evenly
from overflight.datasets.auxiliary import AuxiliarySettings
from overflight.datasets.dataset import load_dataset
from overflight.importers.importer import ImportResult
from overflight_flows.params import DatasetParams, Params
from overflight_flows.setup.edit_params import add_auxiliary_section
from overflight_flows.workspace import Workspace

_SECTION_TEMPLATE = """\
about: {about}
prepare: {{max_side: {max_side}, ground_resolution: {pixel_m}, all_classes: false}}
members: {{}}  # its images train the members of {host}
"""


@dataclass(frozen=True)
class PrimaryDataset:
    """The dataset whose model is also trained on a newly imported auxiliary dataset."""

    name: str
    settings: DatasetParams
    bands: Bands
    working_m: float | None
    """Metres per pixel at its working resolution."""
    class_map: ClassMap
    water: WaterType

    @classmethod
    def from_params(
        cls, workspace: Workspace, params: Params, name: str, scheme: Scheme, water: WaterType | None
    ) -> Self:
        """Look up dataset `name` in `params`. Raise `InputError` if `scheme` cannot be mapped onto its classes."""
        if name not in params.datasets or not params.get_ensemble_members(name):
            trained_names = ", ".join(filter(params.get_ensemble_members, params.datasets))
            raise InputError(f"--for {name} is not a dataset with members. Give one of: {trained_names}")
        settings = params.datasets[name]
        dataset = load_dataset(workspace.get_dataset_paths(name).data)
        with prefix_input_errors(f"--for {name}"):
            class_map = ClassMap.from_schemes(scheme, dataset.scheme, water or "flood")
        working_m = settings.prepare.ground_resolution
        if working_m and settings.prepare.max_side:
            masks = sample_evenly([sample.mask for sample in dataset.samples if sample.mask])
            longer_sides = sorted(max(read_oriented_shape(dataset.directory / mask)) for mask in masks)
            working_m *= max(1, longer_sides[len(longer_sides) // 2] / settings.prepare.max_side)
        return cls(name, settings, dataset.bands, working_m, class_map, water or "flood")

    def add_auxiliary(self, workspace: Workspace, name: str, imported: ImportResult, command: str) -> list[str]:
        """Add dataset `name` to `params.yaml` at this dataset's working resolution. Return notes for the user."""
        max_side = self.settings.prepare.max_side
        if self.working_m and imported.pixel_m:
            max_side = max(32, round(int(imported.shapes.max()) * imported.pixel_m / self.working_m))
        section = _SECTION_TEMPLATE.format(
            about=json.dumps(f"{imported.about}\n\n```sh\n{command}\n```".strip()),
            max_side=json.dumps(max_side),
            pixel_m=json.dumps(imported.pixel_m and float(f"{imported.pixel_m:.4g}")),
            host=self.name,
        )
        remaining_fraction = 1 - sum(row.share for row in self.settings.extra.values())
        fraction = min(AuxiliarySettings().share, round(remaining_fraction / 2, 3))
        add_auxiliary_section(workspace, self.name, name, section, {"share": fraction, "water": self.water})
        target_names = self.class_map.target.names
        return [
            f"'{source}' may be: {', '.join(name for name, allowed in zip(target_names, row, strict=True) if allowed)}."
            for source, row in zip(self.class_map.source.names, self.class_map.allowed, strict=True)
        ]
