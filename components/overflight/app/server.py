"""The app's loopback server, and the checks that every request must pass."""

import atexit
import html
import logging
import os
import secrets
import tempfile
import threading
import webbrowser
from pathlib import Path

from flask import Flask, Response, abort, jsonify, request
from pydantic import ValidationError
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from overflight.app.local_files import MAX_REQUEST_BYTES
from overflight.app.registry import IncidentRegistry
from overflight.app.routes import create_incident_routes, create_start_routes
from overflight.core.errors import InputError

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_THREAD_COUNT = 8
_REDIRECT_FILE_LIFETIME_S = 30
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def create_app(registry: IncidentRegistry, token: str) -> Flask:
    """Return the WSGI application for the incidents of `registry`. The path of each request must start with `token`.

    The token is not a cookie, since a browser sends cookies to every port of a host, including other users' servers.
    """
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.register_blueprint(create_start_routes(registry), url_prefix=f"/{token}")
    app.register_blueprint(create_incident_routes(registry), url_prefix=f"/{token}/incidents/<incident_key>")

    @app.before_request
    def check_request() -> None:
        host = request.headers.get("Host", "")
        if host not in (f"{name}:{request.environ['SERVER_PORT']}" for name in (_HOST, "localhost")):
            abort(403, "The Host header is not this app's address. Open the address that `overflight app` printed.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            abort(403, "The Origin header names another site, which may not use this app.")
        if not secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            abort(403, "The address has no valid token. Open the address that `overflight app` printed.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_RESPONSE_HEADERS)
        return response

    @app.errorhandler(Exception)
    def format_error(error: Exception) -> tuple[Response, int]:
        if isinstance(error, HTTPException):
            return jsonify(error=error.description), error.code or 500
        if isinstance(error, InputError | ValidationError):
            return jsonify(error=str(error)), 400
        if isinstance(error, OSError):
            return jsonify(error=f"{error}. Check the path, its permissions and the free disk space."), 400
        log.error("The request for %s failed.", request.endpoint, exc_info=error)
        return jsonify(error=f"{type(error).__name__}: {error}. The terminal has the details."), 500

    return app


def serve_app(directory: Path | None, model: str | None, port: int, *, open_browser: bool) -> None:
    """Serve the app on the loopback `port` until interrupted, and print its address first.

    Args:
        directory: The result directory to open or create, or None for the start page.
        model: The bundle directory that maps new imagery, or None for the one that each incident stores.
        port: The TCP port, or 0 for a free one.
        open_browser: Whether to open the address in the default browser.
    """
    registry = IncidentRegistry(model)
    token = secrets.token_urlsafe(24)
    try:
        server = create_server(
            create_app(registry, token),
            host=_HOST,
            port=port,
            threads=_THREAD_COUNT,
            max_request_body_size=2 * MAX_REQUEST_BYTES,
        )
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"--port {port}: cannot listen on it ({error}). Pass another port, or omit the option."
        ) from error
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    incident_path = f"incidents/{registry.open_incident(directory).key}/" if directory else ""
    url = f"http://{_HOST}:{server.effective_port}/{token}/{incident_path}"  # type: ignore[union-attr]
    print(f"{url}\nOverflight is running at this address, on this computer only. Press Ctrl+C to stop it.", flush=True)
    if open_browser:
        _open_browser(url)
    server.run()


def _open_browser(url: str) -> None:
    """Open `url` through a private redirect file, since other users can read a browser's command line.

    The file is in the home directory, because a sandboxed browser cannot read the temporary directory.
    """
    descriptor, filename = tempfile.mkstemp(prefix="overflight-app-", suffix=".html", dir=Path.home())
    with os.fdopen(descriptor, "w") as file:
        file.write(f'<meta http-equiv="refresh" content="0;url={html.escape(url)}">')
    path = Path(filename)
    atexit.register(path.unlink, missing_ok=True)
    for delay_s, action in ((0, lambda: webbrowser.open(path.as_uri())), (_REDIRECT_FILE_LIFETIME_S, path.unlink)):
        timer = threading.Timer(delay_s, action)
        timer.daemon = True
        timer.start()
