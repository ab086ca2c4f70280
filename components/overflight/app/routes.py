"""The pages and the JSON endpoints of the app."""

import secrets
from pathlib import Path
from typing import Any

from flask import Blueprint, Response, abort, g, make_response, request, send_file, send_from_directory
from pydantic import BaseModel, TypeAdapter

from overflight.app.incident import Incident
from overflight.app.local_files import MAX_FILE_BYTES, MAX_REQUEST_BYTES, find_layer_file, list_directory_entries
from overflight.app.registry import IncidentRegistry
from overflight.app.view import Snapshot
from overflight.data.jinja import render_template
from overflight.data.map_options import MapOptions, get_metavar, is_stored_option
from overflight.data.situation_files import SITUATION_FILES
from overflight.mapping.inputs import MASKS, OVERLAYS, PREVIEWS
from overflight.mapping.records import REPORT, SUMMARY
from overflight.situation.writers.page import read_leaflet_files

_SERVED_FILES = {*SITUATION_FILES, REPORT, SUMMARY}
_SERVED_DIRECTORIES = {MASKS, OVERLAYS, PREVIEWS}
_LAYER_METAVARS = ("LAYER", "RASTER")


class _IncidentRequest(BaseModel):
    directory: str = ""
    name: str = ""
    """If set, a new incident is created inside `directory`."""
    author: str = ""


class _FileRequest(BaseModel):
    path: str = ""
    """A file or directory on this computer. If it is empty, the upload `batch` is used."""
    batch: str = ""
    option: str = ""
    """The layer option that the file is for, or "" for imagery."""
    flown_at: str = ""


class _ReviewRequest(BaseModel):
    features: list[dict[str, Any]]


def _render_page(template_name: str, **values: Any) -> Response:
    """Render the app's `template_name`, with a policy that permits only its own scripts and requests to the app."""
    nonce = secrets.token_urlsafe(16)
    response = make_response(
        render_template(("overflight.app", "overflight.situation"), template_name, script_nonce=nonce, **values)
    )
    response.headers["Content-Security-Policy"] = (
        f"default-src 'none'; connect-src 'self'; img-src 'self' data:; style-src 'unsafe-inline'; "
        f"script-src 'nonce-{nonce}'; base-uri 'none'; form-action 'none'"
    )
    return response


def _list_options(*, layers: bool) -> list[dict[str, str]]:
    """Return the stored options of `map` that take a layer or, without `layers`, those that take text."""
    return [
        {
            "name": name,
            "label": name.replace("_", " ").capitalize(),
            "description": field.description or "",
            "metavar": metavar,
        }
        for name, field in MapOptions.model_fields.items()
        if is_stored_option(name) and (metavar := get_metavar(name)) and (metavar in _LAYER_METAVARS) == layers
    ]


def create_start_routes(registry: IncidentRegistry) -> Blueprint:
    """Return the routes that list, create and open the incidents of `registry`."""
    routes = Blueprint("start", __name__)

    @routes.get("/")
    def show_start_page() -> Response:
        return _render_page(
            "start.html", incidents=registry.list_incidents(), parent_directory=registry.parent_directory
        )

    @routes.get("/directory")
    def list_directory() -> dict[str, Any]:
        return list_directory_entries(Path(request.args.get("path") or "~").expanduser().absolute())

    @routes.post("/incidents")
    def open_incident() -> dict[str, str]:
        body = _IncidentRequest.model_validate(request.json)
        directory = Path(body.directory).expanduser()
        incident = (
            registry.create_incident(directory, body.name, body.author)
            if body.name
            else registry.open_incident(directory, create=False)
        )
        return {"url": f"incidents/{incident.key}/"}

    return routes


def create_incident_routes(registry: IncidentRegistry) -> Blueprint:
    """Return the routes of one open incident of `registry`, whose URL prefix must contain `<incident_key>`."""
    routes = Blueprint("incident", __name__)

    @routes.url_value_preprocessor
    def store_incident_key(_endpoint: str | None, values: dict[str, Any] | None) -> None:
        g.incident_key = (values or {}).pop("incident_key")

    def get_incident() -> Incident:
        return registry.incidents.get(g.incident_key) or abort(404, "This incident is not open. Go to the start page.")

    def get_snapshot() -> Snapshot:
        return get_incident().get_snapshot(request.args.get("flight", type=int))

    @routes.get("/")
    def show_incident_page() -> Response:
        return _render_page(
            "app.html",
            title=get_incident().name,
            directory=get_incident().directory,
            leaflet=read_leaflet_files(),
            layer_options=_list_options(layers=True),
            text_options=_list_options(layers=False),
            max_file_bytes=MAX_FILE_BYTES,
            chunk_bytes=MAX_REQUEST_BYTES,
        )

    @routes.get("/status")
    def get_status() -> dict[str, Any]:
        return get_incident().get_status()

    @routes.get("/situation")
    def get_situation() -> dict[str, Any]:
        is_running = get_incident().queue.is_active
        return get_snapshot().data | {"isStale": is_running}

    @routes.get("/basemap")
    def get_basemap() -> Response:
        return Response(get_snapshot().get_basemap(request.args.get("site", 0, type=int)), mimetype="image/webp")

    @routes.get("/chip")
    def get_chip() -> Response:
        size_px = min(max(request.args.get("size", 480, type=int), 16), 1600)
        return Response(get_snapshot().render_chip(request.args["key"], size_px), mimetype="image/webp")

    @routes.get("/photo")
    def get_photo() -> Response:
        return send_file(get_incident().find_photo(request.args["image"]))

    @routes.get("/route")
    def get_route() -> dict[str, Any]:
        return get_snapshot().find_route(request.args["to"])

    @routes.put("/uploads/<batch>")
    def upload_chunk(batch: str) -> dict[str, Any]:
        offset, file_size = (request.args.get(name, 0, type=int) for name in ("offset", "size"))
        get_incident().uploads.write_chunk(batch, request.args["name"], offset, file_size, request.get_data())
        return {}

    @routes.post("/inputs")
    def add_input() -> dict[str, Any]:
        incident, body = get_incident(), _FileRequest.model_validate(request.json)
        path = Path(body.path).expanduser().absolute() if body.path else incident.uploads.commit_batch(body.batch)
        if body.option:
            incident.set_options({body.option: str(path if body.path else find_layer_file(path))})
        else:
            incident.add_imagery(path, body.flown_at)
        return {}

    @routes.post("/options")
    def set_options() -> dict[str, Any]:
        get_incident().set_options(TypeAdapter(dict[str, str]).validate_python(request.json))
        return {}

    @routes.post("/queue/<any(cancel, resume):action>")
    def control_queue(action: str) -> dict[str, Any]:
        queue = get_incident().queue
        (queue.cancel if action == "cancel" else queue.resume)()
        return {}

    @routes.delete("/queue/<key>")
    def remove_task(key: str) -> dict[str, Any]:
        get_incident().queue.remove_task(key)
        return {}

    @routes.post("/reviews")
    def add_reviews() -> dict[str, Any]:
        return {"keys": get_incident().add_reviews(_ReviewRequest.model_validate(request.json).features)}

    @routes.delete("/reviews/<key>")
    def remove_review(key: str) -> dict[str, Any]:
        get_incident().remove_review(key)
        return {}

    @routes.post("/question")
    def answer_question() -> dict[str, Any]:
        question = TypeAdapter(str).validate_python(request.json)
        return get_incident().answer_question(question, request.args.get("flight", type=int))

    @routes.post("/exports/<name>")
    def prepare_export(name: str) -> dict[str, Any]:
        get_incident().prepare_export(name)
        return {}

    @routes.get("/exports/<name>")
    def download_export(name: str) -> Response:
        return send_file(get_incident().get_export_path(name), as_attachment=True)

    @routes.get("/files/<path:name>")
    def get_result_file(name: str) -> Response:
        subdirectory, _, relative_path = name.partition("/")
        if subdirectory in _SERVED_DIRECTORIES:
            return send_from_directory(get_incident().directory / subdirectory, relative_path)
        return send_from_directory(get_incident().directory, name) if name in _SERVED_FILES else abort(404)

    return routes
