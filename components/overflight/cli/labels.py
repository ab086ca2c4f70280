"""The commands that score models on labelled images, and select images to label."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from overflight.cli.masks import MASK_ENCODINGS, SCHEME_HELP
from overflight.cli.options import add_read_options, get_read_options, parse_positive_int, raise_input_errors
from overflight.cli.tracking import resolve_model, track_evaluation

if TYPE_CHECKING:
    from overflight.evaluation.comparison import Comparison


def add_commands(add_parser: Callable[..., ArgumentParser]) -> None:
    """Register the commands `evaluate` and `suggest` through `add_parser`."""
    evaluate_parser = add_parser("evaluate", help="score and compare models on a directory of labelled images")
    evaluate_parser.add_argument("images", type=Path, metavar="IMAGES", help="a directory of images")
    evaluate_parser.add_argument(
        "masks", type=Path, metavar="MASKS", help="their ground-truth masks, under the same names"
    )
    evaluate_parser.add_argument(
        "--classes", required=True, metavar="SCHEME", help=f"the masks' classes: {SCHEME_HELP}"
    )
    evaluate_parser.add_argument(
        "--model",
        action="append",
        metavar="M",
        help="a bundle, an MLflow URI or default; repeat the option to compare models with the first",
    )
    evaluate_parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="the directory for the scores and the report"
    )
    evaluate_parser.add_argument(
        "--groups",
        type=Path,
        metavar="CSV",
        help="a table of id and group, to use instead of the overlaps that are found",
    )
    evaluate_parser.add_argument(
        "--ensemble", action="store_true", help="score each model's full ensemble, not its student"
    )
    evaluate_parser.add_argument(
        "--values", choices=MASK_ENCODINGS, help="how the masks encode classes; by default source values"
    )
    evaluate_parser.set_defaults(run=_run_evaluate)

    suggest_parser = add_parser("suggest", help="rank unlabelled images by how much their labels would improve a model")
    suggest_parser.add_argument(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="images, directories, or an imported dataset such as data/NAME",
    )
    suggest_parser.add_argument(
        "--model", default="default", metavar="M", help="a bundle or an MLflow URI; by default the flood model"
    )
    suggest_parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="the directory for the ranking and the LabelMe files"
    )
    suggest_parser.add_argument(
        "--count",
        type=parse_positive_int,
        default=50,
        metavar="N",
        help="the number of images to export; by default 50",
    )
    suggest_parser.set_defaults(run=_run_suggest)

    for parser in (evaluate_parser, suggest_parser):
        add_read_options(parser)


def _run_evaluate(options: Namespace) -> None:
    from overflight.evaluation.evaluate import evaluate

    arguments = {name: getattr(options, name) for name in ("groups", "ensemble", "values")} | get_read_options(options)
    with ExitStack() as stack:
        models = {name: stack.enter_context(resolve_model(name)) for name in options.model or ["default"]}
        comparison = evaluate(options.images, options.masks, options.classes, models, options.out, **arguments)
    print(
        *comparison.notes, *_format_comparison(comparison), f"Open {options.out / 'report.html'}", sep="\n", flush=True
    )
    arguments |= {name: getattr(options, name) for name in ("images", "masks", "classes")}
    track_evaluation(comparison, {name: str(value) for name, value in arguments.items() if value}, options.out)
    raise_input_errors(comparison.errors, "images were left out")


def _format_comparison(comparison: "Comparison") -> list[str]:
    from overflight.evaluation.comparison import format_estimate, format_metric_name

    lines = [
        f"Scored {len(comparison.images)} images. The 95% intervals come from {comparison.bootstrap.groups} groups."
    ]
    lines += [f"{name}: mIoU {format_estimate(scores['miou'])}" for name, scores in comparison.intervals.items()]
    baseline_name = next(iter(comparison.models))
    verdicts = comparison.verdicts
    for name, differences in comparison.differences.items():
        lines.append(f"{name} minus {baseline_name}, in percentage points:")
        lines += [
            f"  {format_metric_name(key)}: {format_estimate(estimate, is_difference=True)}"
            for key, estimate in differences.items()
            if estimate["value"] is not None and key.startswith(("miou", "path "))
        ]
        lines.append(verdicts[name])
    return lines


def _run_suggest(options: Namespace) -> None:
    from overflight.bundle.bundle import Bundle
    from overflight.data.read_options import ReadOptions
    from overflight.evaluation.suggest import SUGGESTIONS_FILENAME, TO_LABEL_DIRECTORY, suggest_images

    with resolve_model(options.model) as model:
        read_options = ReadOptions(**get_read_options(options))
        ranked_count, errors = suggest_images(
            options.inputs, options.out, Bundle(model, threads=1), options.count, read_options
        )
    print(f"Ranked {ranked_count} images in {options.out / SUGGESTIONS_FILENAME}.")
    print(
        f"Open {options.out / TO_LABEL_DIRECTORY} in LabelMe to correct the first {min(ranked_count, options.count)}."
    )
    raise_input_errors(errors, "images were left out")
