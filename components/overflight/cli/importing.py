"""The command `import`, which copies a labelled dataset into a workspace."""

import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from overflight.cli.masks import SCHEME_HELP
from overflight.cli.tracking import resolve_model
from overflight.importers.formats.registry import load_importers


class _LayoutNames:
    """The choices of the layout. The importers are loaded on first use, so that other commands start without them."""

    def __iter__(self) -> Iterator[str]:
        return iter([*load_importers(), "folders", "result"])


def add_command(add_parser: Callable[..., ArgumentParser]) -> None:
    """Register the command `import` through `add_parser`."""
    parser = add_parser("import", help="copy a labelled dataset into this workspace, and give it settings and stages")
    parser.add_argument(
        "layout",
        choices=_LayoutNames(),
        metavar="LAYOUT",
        help="the source's layout: %(choices)s; result is an output directory of map that you have reviewed or edited",
    )
    parser.add_argument(
        "source", type=Path, metavar="SRC", help="a directory, a zip file or a raster, which is only read"
    )
    parser.add_argument("--name", required=True, help="the name of the dataset, and of its model")
    parser.add_argument("--classes", metavar="SCHEME", help=f"the classes: {SCHEME_HELP}; required for folders")
    parser.add_argument(
        "--splits", type=Path, metavar="CSV", help="a table with the column id, and the columns split, group or both"
    )
    parser.add_argument("--resplit", action="store_true", help="ignore the split that the source's directories define")
    parser.add_argument(
        "--skip-faulty", action="store_true", help="import the dataset without the files that have errors"
    )
    parser.add_argument(
        "--replace", action="store_true", help="import an existing dataset again, and keep its settings"
    )
    parser.add_argument(
        "--base",
        metavar="NAME",
        help="reuse that dataset's members, and train only for the classes that this dataset adds",
    )
    parser.add_argument("--start", metavar="M", help="fine-tune this model; default names the packaged flood model")
    parser.add_argument(
        "--for", metavar="NAME", help="add this dataset as auxiliary training data for that dataset's model"
    )
    parser.add_argument(
        "--water",
        choices=("flood", "permanent", "none"),
        help="with --for or --start, take the labels as partial, and name the water that the images may show",
    )
    parser.add_argument(
        "--minutes",
        type=_parse_positive_float,
        help="the minutes of training: by default 30 on two cores, or 80 for floods, and 5 on a GPU",
    )
    parser.add_argument(
        "--recipe",
        choices=("bdci", "floodnet", "ginet"),
        help="for the gpu profile, train these published networks instead of the default teachers",
    )
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="a file or directory of map layers, or of COCO, LabelMe or YOLO labels",
    )
    parser.add_argument("--label-field", metavar="NAME", help="the attribute of a map layer that holds the class")
    parser.add_argument(
        "--line-width",
        type=_parse_positive_float,
        metavar="W",
        help="the width of lines, in metres for map layers and in pixels for LabelMe",
    )
    parser.add_argument("--background", metavar="CLASS", help="the class of the pixels that no shape covers, or ignore")
    parser.add_argument(
        "--unannotated",
        choices=("background", "unlabelled"),
        help="how to treat an image that the labels list without any shape",
    )
    parser.add_argument(
        "--images", metavar="NAME", help="the name of the directories that hold images, if it is non-standard"
    )
    parser.add_argument(
        "--masks", metavar="NAME", help="the name of the directories that hold masks, if it is non-standard"
    )
    parser.set_defaults(run=partial(_run_import, parser))


def _parse_positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise ArgumentTypeError(f"expected a number above 0 and below 1000000, with a point for decimals, but got {text!r}")


def _run_import(parser: ArgumentParser, options: Namespace) -> None:
    annotation_options = (
        options.labels,
        options.label_field,
        options.line_width,
        options.background,
        options.unannotated,
    )
    importer = load_importers().get(options.layout)
    default_scheme = options.classes or (importer and importer.scheme)
    if not (default_scheme or options.start or options.layout == "result"):
        parser.error(f"the layout {options.layout} needs --classes")
    if options.layout != "folders" and (options.images or options.masks or any(annotation_options)):
        parser.error("--images, --masks, --labels and the options about shapes apply only to the layout folders")
    if any(annotation_options) and (options.images or options.masks):
        parser.error("--images and --masks are for masks, not for labels that are shapes")
    if options.layout == "result" and options.classes:
        parser.error("the layout result takes its classes from the model that mapped it, so leave --classes out")
    primary_dataset = getattr(options, "for")
    if sum(map(bool, (options.start, options.base, primary_dataset))) > 1:
        parser.error("give only one of --start, --base and --for")
    if (options.water and not (primary_dataset or options.start)) or (options.minutes and primary_dataset):
        parser.error("--water needs --for or --start, and --minutes cannot be used with --for")

    from overflight.bundle.layout import resolve_bundle_directory
    from overflight.bundle.manifest import read_manifest
    from overflight.core.scheme import Scheme, load_scheme
    from overflight.importers.formats.annotations import LabelOptions
    from overflight.importers.formats.directories import read_any_format
    from overflight.situation.labels import read_labels, read_situation_scheme, write_labels
    from overflight_flows.setup.add_dataset import ImportRequest, add_dataset
    from overflight_flows.workspace import Workspace

    with resolve_model(options.start or "") as model, TemporaryDirectory(prefix="overflight-") as scratch_directory:
        start_bundle = resolve_bundle_directory(model) if model else None
        source = options.source
        if options.layout == "result":
            scheme, source = read_situation_scheme(source), Path(scratch_directory)
            write_labels(options.source, source)
        elif start_bundle and not default_scheme:
            scheme = read_manifest(start_bundle).scheme
        else:
            scheme = default_scheme if isinstance(default_scheme, Scheme) else load_scheme(str(default_scheme))
        directory_reader = partial(
            read_any_format,
            label_options=LabelOptions(scheme, *annotation_options),
            image_directory=options.images,
            mask_directory=options.masks,
        )
        request = ImportRequest(
            name=options.name,
            reader=importer.read_source
            if importer
            else read_labels
            if options.layout == "result"
            else directory_reader,
            source=source,
            scheme=scheme,
            split_table=options.splits,
            resplit=options.resplit,
            skip_faulty=options.skip_faulty,
            replace=options.replace,
            base=options.base,
            start=start_bundle,
            minutes=options.minutes,
            recipe=options.recipe,
            extra_for=primary_dataset,
            water=options.water,
            command=_format_import_command(options),
        )
        print(add_dataset(Workspace.find(), request))


def _format_import_command(options: Namespace) -> str:
    """Reconstruct the command line from `options` for the model card, without this machine's directories."""
    arguments = ["overflight", "import", options.layout, options.source.resolve().name]
    for key, value in vars(options).items():
        if value and key not in ("layout", "source", "run", "replace"):
            is_path = key in ("classes", "splits", "start", "labels") and Path(value).exists()
            argument = Path(value).resolve().name if is_path else f"{value:g}" if isinstance(value, float) else value
            arguments += [f"--{key.replace('_', '-')}", *([] if value is True else [argument])]
    return shlex.join(arguments)
