"""The command that starts the browser app."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path


def add_commands(add_parser: Callable[..., ArgumentParser]) -> None:
    """Register the command `app` through `add_parser`."""
    parser = add_parser("app", help="map, review and export an incident in the browser")
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        metavar="DIR",
        help="the result directory to open or create; by default you choose one in the browser",
    )
    parser.add_argument("--port", type=int, default=0, metavar="N", help="the loopback port; by default a free one")
    parser.add_argument("--no-browser", action="store_true", help="print the address without opening a browser")
    parser.add_argument(
        "--model",
        metavar="M",
        help="the bundle directory that maps new imagery; by default the incident's, or the flood model",
    )
    parser.set_defaults(run=_run_app)


def _run_app(options: Namespace) -> None:
    from overflight.app.server import serve_app
    from overflight.bundle.layout import resolve_bundle_directory

    if options.model:
        resolve_bundle_directory(options.model)
    serve_app(options.directory, options.model, options.port, open_browser=not options.no_browser)
