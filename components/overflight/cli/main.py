"""The `overflight` command: parsing, logging and exit status."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

from overflight import __version__
from overflight.cli import app, imagery, labels, masks, routes, workspace
from overflight.core.errors import EXIT_TEMPFAIL, InputError, TransientError


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of every command."""
    parser = argparse.ArgumentParser(prog="overflight", description="Flood and land-cover maps from aerial imagery.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_parser(name: str, help: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.")

    for module in (app, imagery, routes, workspace, labels, masks):
        module.add_commands(add_parser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`. Return 0 on success and 1 for invalid input. A usage error exits with 2."""
    options = build_parser().parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for name in ("overflight", "overflight_flows"):
        logger = logging.getLogger(name)
        logger.handlers = [logging.StreamHandler(sys.stderr)]
        logger.propagate = False
        logger.setLevel(logging.INFO)
    exit_code = 1
    try:
        return int(options.run(options) or 0)
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Python would otherwise fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except InputError as error:
        message = str(error)
    except (TransientError, OSError) as error:
        advice = ". Check the path, its permissions and the free disk space." if isinstance(error, OSError) else ""
        is_permanent = isinstance(error, FileNotFoundError | PermissionError)
        message = f"{error}{advice}"
        exit_code = EXIT_TEMPFAIL if "stage" in options and not is_permanent else 1
    except ModuleNotFoundError as error:
        message = f"this command needs the package {error.name}. "
        message += "Install the `train` extra: in Overflight's source directory, run pip install '.[train]'"
    except KeyboardInterrupt:
        return 130
    print(f"overflight: {message}", file=sys.stderr)
    return exit_code
