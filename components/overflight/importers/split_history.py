"""The split of every image that a dataset has ever held, so that a later import keeps it."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from overflight.core.errors import prefix_input_errors
from overflight.core.files import write_text
from overflight.core.progress import map_with_progress
from overflight.data.images import read_image
from overflight.datasets.dataset import HEADER_FILENAME, Sample, Split, load_dataset, read_json_lines
from overflight.datasets.pairs import compute_fingerprint

HISTORY_FILENAME = "splits.jsonl"


@dataclass(frozen=True, slots=True)
class SplitRecord:
    """The assignment of one image."""

    id: str
    fingerprint: str | None
    split: Split | None
    """None if the image was dropped because it overlaps two splits."""
    source_split: Split | Literal["unknown"] | None
    """The split that the source or the split table gave. A dataset without a history file does not record it."""
    group: str
    size_px: int
    """The longer side."""


class SplitHistory:
    """The records of earlier imports, looked up by content and by id."""

    def __init__(self, records: Iterable[SplitRecord] = ()) -> None:
        self.records = list(records)
        self._by_content = {(record.id, record.fingerprint): record for record in self.records}
        self._by_fingerprint = {record.fingerprint: record for record in self.records if record.fingerprint}
        self._by_id = {record.id: record for record in self.records}

    @classmethod
    def from_dataset(cls, directory: Path) -> Self:
        """Read the history of the dataset in `directory`, or derive it from its manifest. It may not exist yet."""
        if (directory / HISTORY_FILENAME).is_file():
            return cls(read_json_lines(directory / HISTORY_FILENAME, lambda row: SplitRecord(**row)))
        if not (directory / HEADER_FILENAME).is_file():
            return cls()
        dataset = load_dataset(directory)

        def create_record(sample: Sample) -> SplitRecord:
            if not (path := directory / sample.image).is_file():
                return SplitRecord(sample.id, None, sample.split, "unknown", sample.group, 1)
            with prefix_input_errors(path):
                pixels = read_image(path, dataset.bands).pixels
            fingerprint, size_px = compute_fingerprint(pixels), max(pixels.shape[:2])
            return SplitRecord(sample.id, fingerprint, sample.split, "unknown", sample.group, size_px)

        return cls(map_with_progress(create_record, dataset.samples, "Reading the earlier splits"))

    def find_record(self, sample_id: str, fingerprint: str | None) -> SplitRecord | None:
        """Return the record with the same pixels, which survives renaming, or else that with the same `sample_id`."""
        return (
            self._by_content.get((sample_id, fingerprint))
            or self._by_fingerprint.get(fingerprint or "")
            or self._by_id.get(sample_id)
        )

    def write_file(self, directory: Path, new_records: list[SplitRecord]) -> None:
        """Write `new_records` to the dataset in `directory`, after the records of the images that have left it."""
        new_keys = {(record.id, record.fingerprint) for record in new_records}
        records = [record for record in self.records if (record.id, record.fingerprint) not in new_keys] + new_records
        write_text(directory / HISTORY_FILENAME, "".join(json.dumps(asdict(record)) + "\n" for record in records))
