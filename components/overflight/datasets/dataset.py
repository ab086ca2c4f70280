"""The on-disk format that all imported datasets have."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel

from overflight.core.errors import InputError
from overflight.core.files import read_json, write_json, write_text
from overflight.core.scheme import Scheme
from overflight.core.settings import read_versioned_json
from overflight.data.bands import RGB, Bands

FORMAT_VERSION = 1
HEADER_FILENAME = "dataset.json"
MANIFEST_FILENAME = "manifest.jsonl"
QUESTIONS_FILENAME = "questions.json"
OVERLAPS_FILENAME = "overlaps.jsonl"
_RESTORE_ADVICE = "Restore it with `dvc checkout`, or import the dataset again."

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)


@dataclass(frozen=True, slots=True)
class Sample:
    """One image. The paths `image` and `mask` are relative to the dataset directory."""

    id: str
    image: str
    mask: str | None
    split: Split
    group: str
    """Images that cover the same area have the same group."""
    label: str | None = None


@dataclass(frozen=True, slots=True)
class Question:
    """A question about one sample."""

    key: str
    sample: str
    text: str
    type: str
    answer: str | None


@dataclass(frozen=True)
class Dataset:
    """An imported dataset."""

    directory: Path
    scheme: Scheme
    samples: list[Sample]
    source_errors: list[str]
    """The errors of the source files that the importer skipped."""
    bands: Bands = RGB
    overlaps: Sequence[tuple[str, str]] = ()
    """The id pairs of images that cover the same area."""

    def find_leaked_ids(self) -> set[str]:
        """Return the validation images that overlap a training image, and the test images that overlap either."""
        ranks = {sample.id: SPLITS.index(sample.split) for sample in self.samples}
        return {
            max(pair, key=ranks.__getitem__)
            for pair in self.overlaps
            if all(name in ranks for name in pair) and ranks[pair[0]] != ranks[pair[1]]
        }

    def read_questions(self) -> list[Question]:
        """Read the questions. Return an empty list if the dataset has none."""
        path = self.directory / QUESTIONS_FILENAME
        try:
            return [Question(**record) for record in read_json(path)] if path.exists() else []
        except (TypeError, ValueError) as error:
            raise _create_corruption_error(path, error) from error

    def write_metadata(self, questions: list[Question]) -> None:
        """Write the header, the overlaps, the manifest and `questions`. Images and masks are not written."""
        header = _Header(scheme=self.scheme, bands=self.bands, source_faults=self.source_errors)
        write_json(self.directory / HEADER_FILENAME, header.model_dump())
        write_text(self.directory / OVERLAPS_FILENAME, "".join(json.dumps(pair) + "\n" for pair in self.overlaps))
        write_text(
            self.directory / MANIFEST_FILENAME, "".join(json.dumps(asdict(sample)) + "\n" for sample in self.samples)
        )
        if questions:
            write_json(self.directory / QUESTIONS_FILENAME, [asdict(question) for question in questions])


class _Header(BaseModel):
    format: int = FORMAT_VERSION
    scheme: Scheme
    bands: Bands = RGB
    source_faults: list[str]


def load_dataset_scheme(directory: Path) -> Scheme:
    """Read the scheme of the dataset in `directory`, without its manifest."""
    return _read_header(directory).scheme


def load_dataset(directory: Path) -> Dataset:
    """Read the header, manifest and overlaps of the dataset in `directory`."""
    header = _read_header(directory)
    samples = read_json_lines(directory / MANIFEST_FILENAME, lambda row: Sample(**row))
    if invalid_samples := [sample for sample in samples if sample.split not in SPLITS]:
        raise _create_corruption_error(
            directory / MANIFEST_FILENAME, f"{invalid_samples[0].id} has the split '{invalid_samples[0].split}'"
        )
    overlaps = read_json_lines(directory / OVERLAPS_FILENAME, tuple) if (directory / OVERLAPS_FILENAME).exists() else []
    return Dataset(directory, header.scheme, samples, header.source_faults, header.bands, overlaps)


def read_json_lines(path: Path, parse_record: Callable[[Any], Any]) -> list[Any]:
    """Apply `parse_record` to each line of the dataset's JSON Lines file at `path`."""
    try:
        with path.open(encoding="utf-8") as lines:
            return [parse_record(json.loads(line)) for line in lines if line.strip()]
    except (OSError, TypeError, ValueError) as error:
        raise _create_corruption_error(path, error) from error


def _read_header(directory: Path) -> _Header:
    path = directory / HEADER_FILENAME
    if not path.is_file():
        raise InputError(
            f"{directory} holds no dataset: {HEADER_FILENAME} is missing. "
            "Run `overflight import`, or `dvc pull` in a clone."
        )
    return read_versioned_json(_Header, path, FORMAT_VERSION, _RESTORE_ADVICE)


def _create_corruption_error(path: Path, reason: object) -> InputError:
    return InputError(f"{path} is damaged ({reason}). {_RESTORE_ADVICE}")
