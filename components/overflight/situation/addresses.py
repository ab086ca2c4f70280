"""Merging of the addresses that share a building, and the totals of people."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from overflight.analysis.states import State
from overflight.core.arrays import Array
from overflight.data.feature_names import TAG_FIELDS, format_address, format_feature_name, is_naming_field
from overflight.situation.access import Access
from overflight.situation.footprints import find_first_duplicates
from overflight.situation.tables import NO_SOURCE, Table
from overflight.situation.user_layers import UserLayer

_SEPARATOR = "; "


def merge_addresses(buildings: Table, layer: UserLayer) -> tuple[Table, UserLayer]:
    """Merge the rows of `buildings` that have the same outline.

    Args:
        buildings: A row for each feature of `layer`, and for each building that only the imagery shows.
        layer: The user's buildings.

    Returns:
        A row for each building, with the columns `address_count`, `other_addresses` and, if `layer` has them,
        `people`. Also `layer`, with the text attributes of all addresses of a building joined in its `source` row.
    """
    sources = buildings["source"].copy()
    is_predicted = sources == NO_SOURCE
    first_rows = find_first_duplicates(buildings.shapes)
    groups = defaultdict(list)
    for row_index in np.flatnonzero((np.bincount(first_rows, minlength=1)[first_rows] > 1) & ~is_predicted).tolist():
        groups[first_rows[row_index]].append(row_index)
    keep_mask = np.ones(len(buildings), bool)
    address_counts = np.ma.array(np.ones(len(buildings), int), mask=is_predicted)
    other_addresses = np.full(len(buildings), None, object)
    people = np.append(np.full(len(layer.shapes), np.nan) if layer.people is None else layer.people, np.nan)[sources]
    fields = {name: column.copy() for name, column in layer.fields.items()}
    for row_indices in groups.values():
        attributes = {source: layer.get_attributes(source) for source in sorted(sources[row_indices].tolist())}
        addressed_sources = [source for source in attributes if format_address(attributes[source])] or [*attributes]
        primary_source, *other_sources = addressed_sources
        # A review is matched to only one of several equal outlines.
        row_index = max(row_indices, key=lambda index: buildings["review"][index] is not None)
        keep_mask[row_indices] = False
        keep_mask[row_index] = True
        sources[row_index] = primary_source
        address_counts[row_index] = len(addressed_sources)
        other_addresses[row_index] = _join_texts([format_feature_name(attributes[source]) for source in other_sources])
        if not np.isnan(people[row_indices]).all():
            people[row_index] = np.nansum(people[row_indices])
        for name, column in fields.items():
            if column.dtype == object and name not in TAG_FIELDS and not is_naming_field(name):
                column[primary_source] = _join_texts(layer.fields[name][[*attributes]].tolist())
    columns = {"source": sources, "address_count": address_counts, "other_addresses": other_addresses}
    if layer.people is not None:
        values = np.nan_to_num(people)
        columns["people"] = np.ma.array(values if (values % 1).any() else values.astype(int), mask=np.isnan(people))
    return Table(buildings.shapes, buildings.columns | columns).select_rows(keep_mask), replace(layer, fields=fields)


def _join_texts(texts: list[str | None]) -> str | None:
    return _SEPARATOR.join(dict.fromkeys(filter(None, texts))) or None


def compute_people_totals(buildings: Table) -> dict[str, float]:
    """Return the entry `people` of `situation.json`: the sums of the column `people` of `buildings`."""

    def sum_people(mask: Array) -> float:
        return round(np.ma.filled(buildings["people"], 0)[mask].sum().item(), 1)  # type: ignore[no-any-return]

    totals = {state.name.lower(): sum_people(buildings["state"] == state) for state in State}
    totals["cut_off"] = sum_people(buildings["access"] == Access.CUT_OFF)
    return totals | {"buildings_without_value": int(np.ma.count_masked(buildings["people"]))}
