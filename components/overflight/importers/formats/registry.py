"""The registry of source layouts. Each module in `formats` may register one with `register_importer`."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from overflight.importers import formats

if TYPE_CHECKING:
    from overflight.core.scheme import Scheme
    from overflight.importers.formats.base import Source

SourceReader = Callable[[Path], "Source"]
"""Lists the images and labels below a root directory."""


@dataclass(frozen=True)
class Importer:
    """One layout of `overflight import`."""

    read_source: SourceReader
    scheme: "Scheme | str | None"
    """The layout's classes, or the name of a built-in scheme. With None, the user must pass `--classes`."""


_importers: dict[str, Importer] = {}


def register_importer(name: str, scheme: "Scheme | str | None" = None) -> Callable[[SourceReader], SourceReader]:
    """Return a decorator that makes a reader the layout `name` of `overflight import`, with the default `scheme`."""

    def register_reader(read_source: SourceReader) -> SourceReader:
        _importers[name] = Importer(read_source, scheme)
        return read_source

    return register_reader


def load_importers() -> dict[str, Importer]:
    """Import every module in `formats`, and return the registered layouts by name."""
    for module in pkgutil.iter_modules(formats.__path__, f"{formats.__name__}."):
        import_module(module.name)
    return dict(sorted(_importers.items()))
