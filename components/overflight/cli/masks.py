"""The commands that work on any tool's masks, with no workspace."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from overflight.cli.options import raise_input_errors
from overflight.core.errors import InputError

MASK_ENCODINGS = ("indices", "source")
SCHEME_HELP = "floodnet, bdci, dubai, water or a YAML file"


def add_commands(add_parser: Callable[..., ArgumentParser]) -> None:
    """Register the commands `score` and `repair` through `add_parser`."""
    score_parser = add_parser("score", help="score a directory of masks against the ground truth")
    score_parser.add_argument(
        "predicted", type=Path, metavar="PREDICTED", help="a directory of predicted masks, or one file"
    )
    score_parser.add_argument("truth", type=Path, metavar="TRUTH", help="the ground-truth masks, under the same names")
    score_parser.add_argument("--classes", required=True, metavar="SCHEME", help=f"the classes: {SCHEME_HELP}")
    score_parser.add_argument("--json", action="store_true", help="print JSON, with values from 0 to 1")
    score_parser.set_defaults(run=_run_score)

    repair_parser = add_parser("repair", help="bridge gaps and remove specks in the roads and water of masks")
    repair_parser.add_argument(
        "masks", type=Path, metavar="MASKS", help="a directory of masks from any tool, or one file"
    )
    repair_parser.add_argument("--classes", required=True, metavar="SCHEME", help=f"the classes: {SCHEME_HELP}")
    repair_parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="the directory for the repaired masks"
    )
    repair_parser.add_argument(
        "--settings",
        default="gentle",
        help="gentle (the default), contest, or a YAML file with the keys of the section repair",
    )
    repair_parser.set_defaults(run=_run_repair)

    for parser in (score_parser, repair_parser):
        parser.add_argument(
            "--values",
            choices=MASK_ENCODINGS,
            help="whether the masks hold the scheme's indices or its source values, where they could be either",
        )
    score_parser.add_argument(
        "--truth-values", choices=MASK_ENCODINGS, help="the same for TRUTH, which by default holds source values"
    )


def _run_score(options: Namespace) -> None:
    from overflight.core.scheme import load_scheme
    from overflight.metrics.mask_scoring import score_directories

    scores = score_directories(
        options.predicted, options.truth, load_scheme(options.classes), options.values, options.truth_values
    )
    if options.json:
        print(json.dumps(scores, indent=1))
        return
    rows = [("mIoU", scores["miou"], 100), *((f"  {name}", iou, 100) for name, iou in scores["iou"].items())]
    for kind, connectivity in scores["connectivity"].items():
        rows += [(f"{kind} clDice", connectivity["cldice"], 100), (f"{kind} path score", connectivity["path"], 100)]
        rows += [(f"{kind} component error", connectivity["component_error"], 1)]
    width = max(len(row[0]) for row in rows)
    for label, value, factor in rows:
        print(f"{label:<{width}}  {'absent' if value is None else f'{factor * value:6.1f}'}")


def _run_repair(options: Namespace) -> None:
    from overflight.core.scheme import LINEAR_KINDS, load_scheme
    from overflight.core.settings import read_yaml, validate_model
    from overflight.postprocessing.mask_directories import repair_directory
    from overflight.postprocessing.settings import CONSERVATIVE_REPAIR, CONTEST_REPAIR, RepairSettings

    scheme = load_scheme(options.classes)
    if not any(scheme.get_kind_indices(kind) for kind in LINEAR_KINDS):
        raise InputError(f"{options.classes} has nothing to repair. Give a class 'kind: road' or 'kind: water'.")
    settings_path = Path(options.settings)
    settings = {"gentle": CONSERVATIVE_REPAIR, "contest": CONTEST_REPAIR}.get(options.settings) or validate_model(
        RepairSettings, read_yaml(settings_path), settings_path
    )
    written_count, errors = repair_directory(options.masks, options.out, scheme, settings, options.values)
    print(f"Repaired {written_count} masks into {options.out}.")
    raise_input_errors(errors, "could not be repaired")
