"""The command that finds a route in a result directory. It loads no model."""

import json
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path


def add_commands(add_parser: Callable[..., ArgumentParser]) -> None:
    """Register the command `route` through `add_parser`."""
    parser = add_parser("route", help="find the driest way to an address in a result directory")
    # Otherwise argparse takes a southern position, such as -33.86,151.21, for an option.
    parser._negative_number_matcher = re.compile(r"-\d")
    parser.add_argument("directory", type=Path, metavar="DIR", help="an output directory of map")
    parser.add_argument(
        "--to", required=True, metavar="X", help="the destination: an address, an ID, or latitude,longitude"
    )
    parser.add_argument(
        "--from",
        dest="start",
        metavar="X",
        help="the start, in the same form; by default the best safe place or edge of the survey",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the route to this .gpx, .kml or .geojson file")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=_run_route)


def _run_route(options: Namespace) -> None:
    from overflight.situation.route_files import write_route
    from overflight.situation.routes import find_route

    route = find_route(options.directory, options.to, options.start)
    if options.out:
        write_route(route, options.out)
        print(f"Wrote {options.out}.", file=sys.stderr)
    print(json.dumps(route.to_dict(), indent=1) if options.json else route.describe())
