"""The report of what `map` took from a layer and what it omitted."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from overflight.core.errors import format_truncated_list

_MAX_STORED_EXAMPLES = 1000
_MAX_PRINTED = 8


@dataclass
class LayerReport:
    """What was taken from the file of one option, and what was omitted."""

    option: str
    file: str
    layers: list[str] = field(default_factory=list)
    schema: str | None = None
    taken: int = 0
    omitted: Counter[str] = field(default_factory=Counter)
    """The number of omitted features by reason."""
    examples: dict[str, list[str]] = field(default_factory=dict)
    """The names of omitted features by reason, for those that the user should correct."""
    warnings: list[str] = field(default_factory=list)

    def format_omitted_counts(self) -> str:
        """Return the most frequent reasons for omission, each with its count."""
        counts = [f"{reason}: {count:,}" for reason, count in (+self.omitted).most_common()]
        return format_truncated_list(counts, _MAX_PRINTED, "; ")

    def format_summary(self) -> str:
        """Return the counts as a sentence that names no feature."""
        schema = f" ({self.schema})" if self.schema else ""
        summary = f"{self.option} {self.file}{schema}: took {self.taken:,} feature{'s' * (self.taken != 1)}"
        if self.omitted.total():
            summary += f", and omitted {self.omitted.total():,} ({self.format_omitted_counts()})"
        return f"{summary}."

    def format_lines(self) -> list[str]:
        """Return the summary, the names of omitted features and the warnings, as lines to print."""
        details = [
            f"Omitted for {reason}: {format_truncated_list(names, _MAX_PRINTED, '; ')}."
            for reason, names in self.examples.items()
        ]
        return [self.format_summary(), *(f"  {line}" for line in (*details, *self.warnings))]

    def to_dict(self) -> dict[str, Any]:
        """Return the report's entry under `layers` in `situation.json`."""
        omitted = [
            {"reason": reason, "count": count, "examples": self.examples.get(reason, [])[:_MAX_STORED_EXAMPLES]}
            for reason, count in (+self.omitted).most_common()
        ]
        entry = {"file": self.file, "layers": self.layers, "schema": self.schema, "taken": self.taken}
        return entry | {"omitted": omitted, "warnings": self.warnings, "summary": self.format_summary()}
