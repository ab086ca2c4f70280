"""The auxiliary datasets under the key `extra` of a dataset's section."""

from collections.abc import Sequence

from overflight.core.errors import InputError
from overflight.datasets.auxiliary import AuxiliaryDataset, AuxiliarySettings
from overflight.datasets.prepared import PreparedSplit
from overflight_flows.workspace import DatasetPaths


def load_auxiliary_datasets(paths: DatasetPaths, selected_names: Sequence[str] | None = None) -> list[AuxiliaryDataset]:
    """Return the auxiliary datasets of `paths` that are in `selected_names`, or all of them if that is None."""
    names = list(paths.get_raw_value().get("extra") or ())
    if unknown_names := [name for name in selected_names or () if name not in names]:
        raise InputError(
            f"extra: '{unknown_names[0]}' is not an auxiliary dataset of {paths.name}. "
            f"Give one of: {', '.join(names) or 'none'}"
        )
    scheme = PreparedSplit(paths.prepared / "val").scheme
    return [
        AuxiliaryDataset(
            name=name,
            prepared=paths.workspace.get_dataset_paths(name).prepared.resolve(),
            settings=paths.load_section(AuxiliarySettings, "extra", name),
            target=scheme,
        )
        for name in names
        if selected_names is None or name in selected_names
    ]
