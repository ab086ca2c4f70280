"""The commands that run a model on new imagery, with no PyTorch or workspace."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from overflight.cli.options import add_map_options, add_read_options, get_read_options, raise_input_errors
from overflight.cli.tracking import resolve_model
from overflight.core.files import read_json
from overflight.data.map_options import MapOptions
from overflight.data.situation_files import SITUATION_HTML, SITUATION_JSON


def add_commands(add_parser: Callable[..., ArgumentParser]) -> None:
    """Register the commands `map`, `ask`, `slim` and `sample` through `add_parser`."""
    map_parser = add_parser(
        "map", help="map photos and mosaics, and write a situation report, GIS layers, masks and a summary"
    )
    map_parser.add_argument(
        "inputs",
        nargs="*",
        type=Path,
        metavar="INPUT",
        help="photos, mosaics, or directories of them, which are searched recursively; "
        "none is needed to add a layer or a review to DIR",
    )
    map_parser.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="DIR",
        help="the output directory, which keeps every flight, and each option until it is replaced or set to none",
    )
    add_map_options(map_parser)
    map_parser.set_defaults(run=partial(_run_map, map_parser))

    ask_parser = add_parser("ask", help="answer a question about a photo or a mapped area, or a FloodNet question file")
    ask_parser.add_argument(
        "image", nargs="?", type=Path, metavar="IMAGE", help="a photo, or an output directory of map"
    )
    ask_parser.add_argument(
        "question", nargs="?", metavar="QUESTION", help='a question in English, such as "How many houses are flooded?"'
    )
    ask_parser.add_argument(
        "--evidence",
        type=Path,
        metavar="FILE",
        help="the PNG or JPEG file in which to draw the evidence; by default a temporary file",
    )
    ask_parser.add_argument(
        "--questions",
        type=Path,
        metavar="FILE",
        help="a question file in FloodNet's format, instead of IMAGE and QUESTION",
    )
    ask_parser.add_argument(
        "--images", type=Path, metavar="DIR", help="the directory with the photos that the question file names"
    )
    ask_parser.add_argument("--json", action="store_true", help="print the answer and its evidence as JSON")
    ask_parser.set_defaults(run=partial(_run_ask, ask_parser))

    slim_parser = add_parser("slim", help="copy a model without its ensemble, for inference only")
    slim_parser.add_argument("model", metavar="M", help="a bundle or an MLflow URI")
    slim_parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the output directory for the copy")
    slim_parser.set_defaults(run=_run_slim)

    sample_parser = add_parser("sample", help="write generated data to try Overflight on")
    sample_parser.add_argument(
        "kind",
        choices=("flight", "tiles"),
        help="a flight over a flooded town for map, or labelled land-cover tiles for import",
    )
    sample_parser.add_argument("folder", type=Path, metavar="DIR", help="the output directory")
    sample_parser.set_defaults(run=_run_sample)

    model_help = "a bundle directory, or an MLflow URI such as models:/NAME@champion; by default "
    map_parser.add_argument("--model", metavar="M", help=f"{model_help}the model that DIR stores, or the flood model")
    ask_parser.add_argument("--model", default="default", metavar="M", help=f"{model_help}the flood model")
    ask_parser.add_argument("--ensemble", action="store_true", help=MapOptions.model_fields["ensemble"].description)
    add_read_options(ask_parser)


def _run_map(parser: ArgumentParser, options: Namespace) -> None:
    if not options.inputs and not options.out.is_dir():
        parser.error(f"give an INPUT, since {options.out} does not exist yet")

    from overflight.mapping.run import map_imagery
    from overflight.mapping.settings import select_model

    options.model = select_model(options.model, options.out, has_inputs=bool(options.inputs), remove=options.remove)
    keywords = {name: getattr(options, name) for name in MapOptions.model_fields}
    with resolve_model(options.model) if options.model else nullcontext() as model:
        rows = map_imagery(options.inputs, options.out, model, **keywords)
    if rows:
        mapped_rows = [row for row in rows if row["status"] == "ok"]
        counts = [f"{len(mapped_rows)} of {len(rows)}"] + [
            f"{sum(bool(row.get(key)) for row in mapped_rows)} {key}"
            for key in ("flooded", "unsure")
            if any(key in row for row in mapped_rows)
        ]
        print(f"Mapped {', '.join(counts)}. Open {options.out / 'report.html'}")
    if (options.out / SITUATION_JSON).exists() and (not rows or any(row.get("placed") for row in rows)):
        print(f"{_format_totals(read_json(options.out / SITUATION_JSON))} Open {options.out / SITUATION_HTML}")
    if skipped_rows := [row for row in rows if row["status"] == "skipped"]:
        print(f"Skipped {len(skipped_rows)}, such as {skipped_rows[0]['image']}: {skipped_rows[0]['reason']}")
    raise_input_errors(
        [f"{row['image']}: {row['reason']}" for row in rows if row["status"] == "failed"], "could not be mapped"
    )


def _format_totals(totals: dict[str, Any]) -> str:
    buildings = ", ".join(f"{count} {state.replace('_', ' ')}" for state, count in totals["buildings"].items())
    sentences = [f"Buildings in the whole place: {buildings}"]
    if "access" in totals:
        sentences[0] += f", {totals['access']['unknown']} of unknown access"
    if change := totals.get("change"):
        counts = (f"{values['buildings']} {name.replace('_', ' ')}" for name, values in change.items())
        sentences.append(f"Change: {', '.join(counts)}")
    if len(flights := totals.get("flights", ())) > 1:
        sentences.append(f"Flights: {', '.join((flight['to'] or 'undated')[:10] for flight in flights)}")
    if pins := totals.get("pins"):
        flooded_count = sum(pin["flooded"] for pin in pins)
        sentences.append(f"Photos that are not in these totals: {flooded_count} show flooding")
        sentences[-1] += f", {len(pins) - flooded_count} may" if flooded_count < len(pins) else ""
    if excluded_count := totals["inputs"]["not_placed"]:
        sentences.append(f"Inputs left out: {excluded_count}")
    return " ".join(f"{sentence}." for sentence in sentences)


def _run_sample(options: Namespace) -> None:
    from overflight.demo.samples import SYNTHETIC_DATA_NOTE, write_sample

    print(f"Wrote {write_sample(options.kind, options.folder)} to {options.folder}.\n{SYNTHETIC_DATA_NOTE}")


def _run_slim(options: Namespace) -> None:
    from overflight.bundle.build import write_slim_bundle

    with resolve_model(options.model) as model:
        write_slim_bundle(model, options.out)
    print(f"Wrote {options.out}. Use it with --model.")


def _run_ask(parser: ArgumentParser, options: Namespace) -> None:
    single_arguments = (options.image, options.question, options.evidence)
    batch_arguments = (options.questions, options.images)
    if not (
        (None not in single_arguments[:2] and not any(batch_arguments))
        or (all(batch_arguments) and not any(single_arguments))
    ):
        parser.error("give IMAGE and QUESTION, or --questions and --images")

    from overflight.data.read_options import ReadOptions
    from overflight.vqa.asking import answer_question_file, ask

    read_arguments = get_read_options(options)
    with resolve_model(options.model) as model:
        if options.questions:
            answers, errors = answer_question_file(
                options.questions,
                options.images,
                model,
                ensemble=options.ensemble,
                options=ReadOptions(**read_arguments),
            )
            lines = (f"{key}\t{'' if answer is None else answer}" for key, answer in answers.items())
            print(json.dumps(answers, indent=1) if options.json else "\n".join(lines))
            return raise_input_errors(errors, "could not be answered")
        answer = ask(
            options.image,
            options.question,
            model,
            ensemble=options.ensemble,
            evidence=options.evidence or True,
            **read_arguments,
        )
    if options.json:
        return print(json.dumps(asdict(answer), indent=1))
    unit = answer.evidence.get("unit", "")
    print(f"{answer.answer}{'%' if unit == 'percent' else f' {unit}'}".strip(), flush=True)
    warning = f" Unsure: {answer.evidence['unsure_reason']}." if answer.unsure else ""
    evidence_note = f" Evidence: {answer.evidence['picture']}." if "picture" in answer.evidence else ""
    note = f" {answer.evidence['note'].rstrip('.')}." if answer.evidence.get("note") else ""
    print(f"Method: {answer.method}.{note}{evidence_note}{warning}", file=sys.stderr)
