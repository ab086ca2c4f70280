"""The app's server: its checks on requests, uploads, cancellation, and recovery after it is killed."""

from urllib.parse import urlsplit

import psutil
import pytest

from overflight.app.local_files import MAX_FILE_BYTES, find_layer_file
from overflight.cli.main import main
from overflight.core.errors import InputError
from support.app_server import AppServer
from support.samples import save_image
from support.stub_bundle import create_street_mask, render_mask
from support.synthetic_town import read_totals


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    (directory / "secret.txt").write_text("secret")
    with AppServer(directory, model, directory / "incident") as server:
        server.directory = directory / "incident"
        yield server


def test_serve_app_listens_on_loopback_only(server):
    connections = psutil.Process(server.process.pid).net_connections()
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}
    assert server.client.get("").status_code == 200


def test_serve_app_used_port_names_option(server, capsys):
    assert main(["app", "--no-browser", "--port", str(urlsplit(server.url).port)]) == 1
    assert "Pass another port" in capsys.readouterr().err


@pytest.mark.parametrize(
    "headers",
    [{"Host": "example.test"}, {"Origin": "http://example.test"}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}],
)
def test_create_app_refuses_other_host_or_origin(server, headers):
    assert server.client.get("status", headers=headers).status_code == 403
    assert server.client.post("options", json={"author": "A"}, headers=headers).status_code == 403
    assert "author" not in server.send_request("GET", "status")["options"]


def test_create_app_refuses_missing_or_wrong_token(server):
    address = urlsplit(server.url)
    token = address.path.split("/")[1]
    for path in ("/", "/directory", address.path.replace(token, token[:-1]), address.path.replace(token, "é")):
        response = server.client.get(f"http://{address.netloc}{path}")
        assert response.status_code == 403 and token not in response.text and "set-cookie" not in response.headers


@pytest.mark.parametrize("path", ["files/previews/%2e%2e/%2e%2e/secret.txt", "files/.overflight-app/queue.json"])
def test_get_result_file_serves_only_results(server, path):
    assert server.client.get(path).status_code == 404


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"name": "../outside.txt", "size": 1}, "not a relative path"),
        ({"name": "large.tif", "size": MAX_FILE_BYTES + 1}, "upload limit of 4 GB"),
        ({"name": "gap.tif", "size": 9, "offset": 8}, "interrupted"),
    ],
)
def test_write_chunk_refuses_invalid_upload(server, parameters, message):
    response = server.client.put("uploads/0123abcd", params=parameters, content=b"x")
    assert response.status_code == 400 and message in response.json()["error"]
    assert not list(server.directory.parent.rglob("outside.txt"))


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("inputs", {"path": "/no/such/flight"}, "does not exist"),
        ("options", {"resolution": "fine"}, "--resolution fine"),
        ("options", {"remove": "true"}, "cannot set"),
        ("reviews", {"features": [{"properties": {"review": "damp"}, "geometry": None}]}, "damp"),
    ],
)
def test_create_app_invalid_input_gives_message(server, path, body, message):
    response = server.client.post(path, json=body)
    assert response.status_code == 400 and message in response.json()["error"]


def test_find_layer_file_skips_sidecars(tmp_path):
    for suffix in (".dbf", ".prj", ".shp", ".shx"):
        (tmp_path / f"homes{suffix}").touch()
    assert find_layer_file(tmp_path) == tmp_path / "homes.shp"
    (tmp_path / "roads.gpkg").touch()
    with pytest.raises(InputError, match=r"homes\.shp, roads\.gpkg"):
        find_layer_file(tmp_path)


def test_task_queue_cancelled_or_killed_run_resumes_and_reviews_survive(model, town, tmp_path):
    for index in range(3):
        save_image(tmp_path / f"photos/{index}.png", render_mask(create_street_mask()) + index)
    directory = tmp_path / "incident"
    with AppServer(tmp_path, model, directory) as server:
        server.send_request("POST", "inputs", {"option": "buildings", "path": str(town.homes)})
        server.send_request("POST", "inputs", {"path": str(town.mosaic)})
        server.send_request("POST", "queue/cancel")
        status = server.wait_for_status()
        assert status["isPaused"] and not status["error"] and len(status["tasks"]) == 2
        server.send_request("POST", "queue/resume")
        assert not server.wait_for_status()["tasks"]
        home = next(row for row in server.send_request("GET", "situation")["features"] if row["state"] == "unsure")
        server.send_request("POST", "inputs", {"path": str(tmp_path / "photos")})
        server.send_request("POST", "reviews", {"features": [{"properties": {"id": home["id"], "review": "flooded"}}]})
        server.wait_for_status(lambda status: psutil.Process(server.process.pid).children())
        workers = psutil.Process(server.process.pid).children()
    assert not [worker for worker in psutil.wait_procs(workers, timeout=10)[1] if worker.status() != "zombie"]
    with AppServer(tmp_path, model, directory) as server:
        assert server.send_request("GET", "situation")["totals"]["buildings"]["flooded"] == 3
        assert [task["label"] for task in server.wait_for_status()["tasks"]] == ["photos"]
        server.send_request("POST", "queue/resume")
        assert server.wait_for_status()["reports"][0][1].startswith("Mapped 3 of 3.")
    assert read_totals(directory)["buildings"]["flooded"] == 3
