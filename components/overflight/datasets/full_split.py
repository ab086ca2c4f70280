"""All the images of a split, with or without a mask, with their flood labels and questions."""

from functools import cached_property
from pathlib import Path

from overflight.core.arrays import ImageArray
from overflight.core.files import hash_values, read_json
from overflight.data.images import LoadedImage
from overflight.datasets.dataset import QUESTIONS_FILENAME, Question
from overflight.datasets.prepared import UNLABELLED_DIRECTORY, PreparedSplit, Subset

_FLOODED_LABELS = {"flooded", "flood", "yes", "true", "1"}
_DRY_LABELS = {"nonflooded", "notflooded", "unflooded", "dry", "no", "false", "0"}


def is_flooded(label: str | None) -> bool | None:
    """Return True if the image-level `label` means flooded, False if it means dry, and None otherwise."""
    word = "".join(filter(str.isalnum, (label or "").casefold()))
    return word in _FLOODED_LABELS if word in _FLOODED_LABELS | _DRY_LABELS else None


class FullSplit:
    """A split's labelled images, indexed as in their `PreparedSplit`, followed by its unlabelled images."""

    def __init__(self, prepared_directory: Path, split: str) -> None:
        self.labelled = PreparedSplit(prepared_directory / split)
        self.unlabelled = PreparedSplit(prepared_directory / UNLABELLED_DIRECTORY / split)
        self._images = Subset([self.labelled, self.unlabelled])
        samples = self._images.samples
        self.index_by_id = {sample["id"]: index for index, sample in enumerate(samples)}
        labels = enumerate(is_flooded(sample["label"]) for sample in samples)
        self.flooded = {index: label for index, label in labels if label is not None}
        """The flood label by image index, for the images that have one."""

    def __len__(self) -> int:
        return len(self._images)

    def read_pixels(self, index: int) -> ImageArray:
        """Return image `index` at the working resolution, (height, width, bands) uint8."""
        return self._images.read_pixels(index)

    def read_image(self, index: int) -> LoadedImage:
        """Return image `index` with its nodata mask, as `map` would load its file."""
        return self._images.read_image(index)

    @cached_property
    def questions(self) -> list[Question]:
        """The questions that have an answer."""
        return [Question(**record) for record in read_json(self.unlabelled.directory / QUESTIONS_FILENAME)]

    @cached_property
    def indices_with_questions(self) -> list[int]:
        """The indices of the images that have questions."""
        return sorted({self.index_by_id[question.sample] for question in self.questions})

    @property
    def hash(self) -> str:
        """A content hash of all pixels, labels and questions."""
        question_records = [(question.sample, question.text, question.answer) for question in self.questions]
        return hash_values(self.labelled.hash, self.unlabelled.hash, list(self.flooded.items()), question_records)
