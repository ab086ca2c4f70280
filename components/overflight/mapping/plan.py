"""Matching of a run's inputs, by content, to the records that the output directory already holds."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime
from itertools import chain, count
from pathlib import Path, PurePosixPath

from overflight.core.errors import InputError, format_truncated_list
from overflight.core.files import hash_values
from overflight.core.progress import map_with_progress
from overflight.mapping.inputs import InputFile, find_inputs, normalise_filename, normalise_path
from overflight.mapping.records import InputRecord

_MAX_LISTED_DATES = 10


@dataclass(frozen=True)
class RunPlan:
    """The inputs of a run, and the stored records that it retains or replaces."""

    inputs: list[InputFile]
    """The inputs, with their content hashes and capture times, and renamed where their names are taken."""
    retained_records: list[InputRecord]
    """The records of other content, such as an earlier flight."""
    stale_records: list[tuple[InputRecord, InputFile | None]]
    """The record of each renamed input, with that input, and each obsolete record of a failure, which has no files."""


def plan_run(
    inputs: Sequence[InputFile], records: Sequence[InputRecord], input_paths: Sequence[Path], flown_at: datetime | None
) -> RunPlan:
    """Match `inputs`, found in `input_paths`, to `records`, and assign each a unique name.

    An input takes the capture time `flown_at`, or else that of its record. No record with results is dropped, except
    the frames of a video that was extracted again.
    """
    inputs = _hash_inputs(inputs)
    matches = _match_records(inputs, [record for record in records if record.names])
    matched_names = {record.name for record in matches.values()}
    sources = {input_file.source for input_file in inputs}
    input_directories = [normalise_path(input_path) for input_path in input_paths if input_path.is_dir()]
    origins = {input_file.origin for input_file in inputs if input_file.origin}
    sources |= {origin.source for origin in origins}
    video_ids = {origin.video_id for origin in origins}
    complete_video_ids = {origin.video_id for origin in origins if origin.is_complete}
    retained_records = [
        record
        for record in records
        if record.name not in matched_names
        and record.video_id not in (complete_video_ids if record.result.position else video_ids)
        and (record.names or not (record.source in sources or _is_deleted(Path(record.source), input_directories)))
    ]
    planned_inputs = []
    new_run_id = hash_values([input_file.content for input_file in inputs])[:16]
    for index, input_file in enumerate(_assign_names(inputs, matches, retained_records)):
        stored_time = matches[index].result.flown_at if index in matches else None
        run_id = (matches[index].run_id if index in matches else "") or new_run_id
        planned_inputs.append(replace(input_file, flown_at=flown_at or stored_time, run_id=run_id))
    successors = {record.name: planned_inputs[index] for index, record in matches.items()}
    used_names = {input_file.name for input_file in planned_inputs} | {record.name for record in retained_records}
    return RunPlan(
        planned_inputs,
        sorted(retained_records, key=lambda record: record.name),
        [(record, successors.get(record.name)) for record in records if record.name not in used_names],
    )


def select_records(selectors: Sequence[Path], records: Sequence[InputRecord]) -> list[InputRecord]:
    """Return the `records` that `--remove` selects. `InputError` is raised if one of `selectors` matches none.

    A selector is a name in the summary, a capture date, or a path. An existing path matches by content, and a missing
    one matches the inputs that were mapped from it.
    """
    selected_records: dict[str, InputRecord] = {}
    for selector in selectors:
        if selector.exists():
            inputs = _hash_inputs(find_inputs([selector]))
            contents, sources = {input_file.content for input_file in inputs} - {""}, {file.source for file in inputs}
            matches = [
                record
                for record in records
                if record.video_id in contents
                or (record.content in contents if record.content and record.names else record.source in sources)
            ]
        else:
            matches = [record for record in records if Path(record.source).is_relative_to(normalise_path(selector))]
            matches = [record for record in records if record.result.image == selector.as_posix()] or matches
        with suppress(ValueError):
            day = date.fromisoformat(str(selector))
            matches = matches or [
                record for record in records if (time := record.result.flown_at) and time.date() == day
            ]
        if not matches:
            days = sorted({str(record.result.flown_at.date()) for record in records if record.result.flown_at})
            raise InputError(
                f"--remove {selector} matches no stored input, so nothing was removed. Give its files, a name in "
                f"summary.csv, or a date: {format_truncated_list(days, _MAX_LISTED_DATES) or 'none is known'}."
            )
        selected_records |= {record.name: record for record in matches}
    return list(selected_records.values())


def _hash_inputs(inputs: Sequence[InputFile]) -> list[InputFile]:
    """Return `inputs` with `content` set, except for those that are rejected or unreadable."""

    def hash_input(input_file: InputFile) -> InputFile:
        with suppress(InputError):
            return input_file if input_file.rejection else replace(input_file, content=input_file.hash_content())
        return input_file

    return map_with_progress(hash_input, inputs, "Identifying inputs")


def _match_records(inputs: Sequence[InputFile], records: Sequence[InputRecord]) -> dict[int, InputRecord]:
    """Match `inputs` one-to-one to `records`, and return the record of each matched input by its index."""
    matches: dict[int, InputRecord] = {}
    unmatched_records = {record.name: record for record in records}

    def match_by_key(
        get_key: Callable[[InputFile | InputRecord], Hashable],
        accepts: Callable[[InputFile, InputRecord], bool] = lambda *_: True,
    ) -> None:
        candidates = defaultdict(list)
        for record in unmatched_records.values():
            candidates[get_key(record)].append(record)
        for index, input_file in enumerate(inputs):
            for record in candidates[get_key(input_file)] if index not in matches else ():
                if record.name in unmatched_records and accepts(input_file, record):
                    matches[index] = unmatched_records.pop(record.name)
                    break

    def has_content(input_file: InputFile, _: InputRecord) -> bool:
        return bool(input_file.content)

    match_by_key(lambda file: (file.content, file.source))
    match_by_key(lambda file: (file.content, PurePosixPath(file.name).name), has_content)
    # A copy under another name gets its own results while the original exists.
    match_by_key(lambda file: file.content, lambda file, record: bool(file.content) and not record.is_source_present())
    # The content of an unreadable input is unknown, and so is that of a record from format 1.
    match_by_key(
        lambda file: file.source,
        lambda file, record: not (file.content and record.content) or record.has_format_2_hash(file.path),
    )
    match_by_key(lambda file: file.name, lambda _, record: not record.content and not os.path.lexists(record.source))
    return matches


def _is_deleted(source: Path, input_directories: list[Path]) -> bool:
    """Return True if `source` is missing from one of `input_directories`, and not merely inaccessible."""
    try:
        source.lstat()
    except (FileNotFoundError, NotADirectoryError):
        is_unmounted = any(parent.is_symlink() and not parent.exists() for parent in source.parents)
        return not is_unmounted and any(map(source.is_relative_to, input_directories))
    except OSError:
        pass
    return False


def _assign_names(
    inputs: Sequence[InputFile], matches: dict[int, InputRecord], retained_records: list[InputRecord]
) -> Iterator[InputFile]:
    """Yield `inputs` under the names of their `matches`, or with their directory's name in front if theirs is taken."""
    reserved_records = [*retained_records, *matches.values()]
    reserved_names = {normalise_filename(record.name) for record in reserved_records}
    reserved_display_names = {record.result.image for record in reserved_records}
    input_names = {normalise_filename(input_file.name) for input_file in inputs}
    for index, input_file in enumerate(inputs):
        if (record := matches.get(index)) and (
            record.name == input_file.name or f"/{record.result.image}".endswith(f"/{input_file.display_name}")
        ):
            yield replace(input_file, name=record.name, display_name=record.result.image)
            continue
        directory_name = input_file.directory_name or "flight"
        for prefix in chain(["", f"{directory_name}/"], (f"{directory_name}~{number}/" for number in count(2))):
            name, display_name = prefix + input_file.name, prefix + input_file.display_name
            is_taken = normalise_filename(name) in reserved_names or display_name in reserved_display_names
            if not is_taken and not (prefix and normalise_filename(name) in input_names):
                input_names.add(normalise_filename(name))
                yield replace(input_file, name=name, display_name=display_name)
                break
