"""File discovery, sidecar files and filename matching.

Filenames are compared at three levels, and the strictest level with a match is used:

1. exactly;
2. ignoring letter case, Unicode form, path separator and image suffix;
3. also ignoring leading zeros, which spreadsheets drop, and a role word at either end of the stem (`mask_07`).
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from os.path import normpath
from pathlib import Path, PureWindowsPath
from typing import Generic, TypeVar

from overflight.core.errors import InputError

ValueT = TypeVar("ValueT", bound=Hashable)

IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "org", "photo", "photos", "rgb", "sat"})
MASK_WORDS = frozenset(
    {"ann", "annotation", "annotations", "groundtruth", "gt", "lab", "label", "labels", "mask", "masks"}
    | {"segmentationclass"}
)
_ROLE_WORDS = "|".join(sorted(IMAGE_WORDS | MASK_WORDS | {"pred"}))
ROLE_SUFFIX_PATTERN = re.compile(rf"(?<=.)[-_. ]({_ROLE_WORDS})$", re.IGNORECASE)
_ROLE_PREFIX_PATTERN = re.compile(rf"^({_ROLE_WORDS})[-_. ]?(?=.)(?![a-z])")


def tokenise_filename(name: str) -> list[str]:
    """Split the file or directory `name` into lower-case words."""
    return re.findall(r"[^\W_]+", name.casefold())


def normalise_name(name: str) -> str:
    """Return the key of `name`, a filename or a relative path, at the second comparison level."""
    text = unicodedata.normalize("NFKC", name).casefold().replace("\\", "/").removeprefix("./").strip("/")
    stem, dot, suffix = text.rpartition(".")
    return stem if stem and dot + suffix in IMAGE_SUFFIXES else text


def normalise_name_loosely(name: str) -> str:
    """Return the key of `name`, a filename or a relative path, at the third comparison level."""
    directory, _, stem = normalise_name(name).rpartition("/")
    stem = _ROLE_PREFIX_PATTERN.sub("", ROLE_SUFFIX_PATTERN.sub("", stem))
    return re.sub(r"(?<=/)0+(?=\d+(/|$))", "", f"/{directory}/{stem}")


class NameIndex(Generic[ValueT]):
    """An index of values by filename. A value may have several names."""

    def __init__(self, entries: Iterable[tuple[str, ValueT]]) -> None:
        self._entries = list(entries)
        self._levels: dict[Callable[[str], str], dict[str, dict[ValueT, None]]] = {}

    def find_matches(self, name: str) -> list[ValueT]:
        """Return the values that match `name` at the strictest comparison level that has a match."""
        for normalise in (str, normalise_name, normalise_name_loosely):
            if normalise not in self._levels:
                level: dict[str, dict[ValueT, None]] = defaultdict(dict)
                for entry_name, value in self._entries:
                    level[normalise(entry_name)][value] = None
                self._levels[normalise] = level
            if matches := self._levels[normalise].get(normalise(name)):
                return list(matches)
        return []


PathFeature = tuple[int, str] | Path | str
"""A path component with its index from the end, a parent directory, or a path component at any index."""


class FilenameIndex:
    """An index of image paths that resolves a path from another machine without scanning all images of that name."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = set(paths)
        self._by_stem: dict[str, set[Path]] = defaultdict(set)
        self._by_feature: dict[tuple[str, PathFeature], set[Path]] = defaultdict(set)
        for path in paths:
            self._by_stem[normalise_name(path.name)].add(path)
        self._stems = NameIndex((stem, stem) for stem in self._by_stem)
        for stem, same_stem_paths in self._by_stem.items():
            for path in same_stem_paths if len(same_stem_paths) > 1 else ():
                for feature in (*_enumerate_from_end(path.parts), path.parent, *path.parts):
                    self._by_feature[stem, feature].add(path)

    def resolve_name(self, name: str, annotation_path: Path = Path()) -> list[Path]:
        """Return the image that `name` refers to in `annotation_path`: no path if unknown, and two if ambiguous.

        Images with the same stem are distinguished by the trailing components of `name`, then by the directory of
        `annotation_path`, and then by the words in that path.
        """
        requested_path = PureWindowsPath(name)
        if (exact_path := Path(normpath(annotation_path.parent / requested_path.as_posix()))) in self._paths:
            return [exact_path]
        stems = (
            self._stems.find_matches(requested_path.name)
            or self._stems.find_matches(requested_path.stem)
            or self._stems.find_matches(annotation_path.stem)
        )
        if len(stems) != 1:
            return [min(self._by_stem[stem]) for stem in stems[:2]]
        stem = stems[0]
        groups = [self._by_stem[stem]]

        def find_compatible_groups(*features: PathFeature) -> list[set[Path]]:
            feature_groups = (self._by_feature.get((stem, feature), set()) for feature in features)
            return [group for group in feature_groups if any(_iter_intersection([*groups, group]))]

        for feature in (*_enumerate_from_end(requested_path.parts), annotation_path.parent):
            groups += find_compatible_groups(feature)
        token_groups = find_compatible_groups(*annotation_path.parent.parts, *annotation_path.stem.split("_"))
        return list(islice(_iter_intersection(groups + token_groups), 2)) or list(islice(_iter_intersection(groups), 2))


def _enumerate_from_end(parts: tuple[str, ...]) -> list[PathFeature]:
    return list(enumerate(part.casefold() for part in reversed(parts)))


def _iter_intersection(groups: list[set[Path]]) -> Iterator[Path]:
    return (path for path in min(groups, key=len) if all(path in group for group in groups))


def escape_undecodable_bytes(text: str) -> str:
    """Replace the bytes of the filename `text` that are not valid UTF-8 with backslash escapes."""
    return os.fsencode(text).decode("utf-8", "backslashreplace")


IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
VIDEO_SUFFIXES = frozenset({".m4v", ".mov", ".mp4"})


@dataclass(frozen=True)
class DirectoryListing:
    """The recursive contents of a directory as sorted relative paths, without hidden files and `__MACOSX`."""

    files: list[Path]
    errors: dict[Path, str]
    """The error message of each subdirectory that could not be listed."""
    symlink_loops: list[Path]
    """The symbolic links to an ancestor directory, which are not followed."""


def list_directory(directory: Path) -> DirectoryListing:
    """List `directory` recursively, following symbolic links. A broken link is listed as a file."""
    listing = DirectoryListing([], {}, [])
    pending: list[tuple[Path, tuple[Path, ...]]] = [(Path(), (Path(os.path.realpath(directory)),))]
    while pending:
        relative_path, ancestors = pending.pop()
        try:
            with os.scandir(directory / relative_path) as entries:
                visible_entries = [entry for entry in entries if entry.name[0] != "." and entry.name != "__MACOSX"]
        except OSError as error:
            listing.errors[relative_path] = f"the directory cannot be read ({error.strerror}). Check its permissions."
            continue
        for entry in visible_entries:
            if not (os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112
                listing.files.append(relative_path / entry.name)
            elif any(parent.is_relative_to(real_path := Path(os.path.realpath(entry.path))) for parent in ancestors):
                listing.symlink_loops.append(relative_path / entry.name)
            else:
                pending.append((relative_path / entry.name, (*ancestors, real_path)))
    listing.files.sort()
    listing.symlink_loops.sort()
    return listing


def find_files(directory: Path, suffixes: frozenset[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the relative paths below `directory` with one of `suffixes`. Raise if a subdirectory is unreadable."""
    listing = list_directory(directory)
    for relative_path, message in listing.errors.items():
        raise InputError(f"{directory / relative_path}: {message}")
    return [file for file in listing.files if file.suffix.lower() in suffixes]


def find_sidecars(path: Path) -> list[Path]:
    """Return the sidecar files, such as a world file, that belong to the raster or Shapefile at `path`."""
    suffix = path.suffix.lower()
    suffixes = (f"{suffix}w", f"{suffix[:2]}{suffix[-1:]}w", ".wld", f"{path.suffix}.aux.xml", ".shx", ".hdr", ".prj")
    candidates = (
        path.with_name(path.stem + spelling) for name in suffixes for spelling in dict.fromkeys((name, name.upper()))
    )
    return [sidecar for sidecar in candidates if sidecar.exists()]


def find_subtitle_file(video_path: Path) -> Path | None:
    """Return the `.SRT` file beside `video_path`, or beside its target if it is a symbolic link, or None."""
    candidates = (
        path.with_suffix(suffix) for path in (video_path, video_path.resolve()) for suffix in (".SRT", ".srt")
    )
    return next((path for path in candidates if path.is_file()), None)


def resolve_gdal_path(path: Path) -> Path:
    """Return `path` as an absolute path. A symbolic link is resolved if only its target has sidecar files."""
    if path.is_symlink() and path.exists() and not find_sidecars(path) and find_sidecars(path.resolve()):
        return path.resolve()
    return path.absolute()


ElementT = TypeVar("ElementT")
_SAMPLE_SIZE = 48


def sample_evenly(elements: Sequence[ElementT]) -> Sequence[ElementT]:
    """Return an evenly spaced subset of `elements`: at least `_SAMPLE_SIZE` of them, or all if there are fewer."""
    return elements[:: max(1, len(elements) // _SAMPLE_SIZE)]
