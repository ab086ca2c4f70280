"""The parts of the deployments that need no server. `tests/integration/test_loop.py` runs them."""

import os
import time

import pytest
from ruamel.yaml import YAML

from overflight.core.errors import InputError
from overflight.core.files import write_text
from overflight.core.settings import read_yaml
from overflight.data.map_options import MapOptions
from overflight_flows.drops import find_complete_drops
from overflight_flows.labels import _create_dataset_name
from overflight_flows.mapping import map_folder
from overflight_flows.params import validate_name
from overflight_flows.services.deployments import POOL_LABEL, group_queues, prepare_deployments_file
from overflight_flows.setup.edit_params import apply_overrides
from overflight_flows.setup.init import TEMPLATE_DIRECTORY
from overflight_flows.setup.upgrade import sync_workspace
from overflight_flows.workspace import Workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    write_text(tmp_path / "params.yaml", "format: 1\nprofile: cpu\nseed: 0  # Mine.\ndatasets: {}\n")
    write_text(tmp_path / "prefect.yaml", (TEMPLATE_DIRECTORY / "prefect.yaml").read_text())
    sync_workspace(Workspace(tmp_path))
    return Workspace(tmp_path)


def find_drops(workspace, quiet_seconds=0):
    return list(find_complete_drops(workspace, workspace.root / "flights", quiet_seconds))


@pytest.mark.parametrize("offset_seconds", [-1e6, 1e6])
def test_find_complete_drops_waits_for_copy_with_any_modification_time(workspace, offset_seconds):
    photo = workspace.root / "flights/monday/a.jpg"
    write_text(photo, "a")
    os.utime(photo, (time.time() + offset_seconds,) * 2)
    (workspace.root / "flights/empty").mkdir()
    assert find_drops(workspace, 600) == []
    assert [drop.path.name for drop in find_drops(workspace)] == ["monday"]
    write_text(photo.with_name("b.jpg.part"), "b")
    assert find_drops(workspace) == []


def test_drop_is_processed_until_content_or_failed_settings_change(workspace):
    write_text(workspace.root / "flights/monday/a.jpg", "a")
    [drop] = find_drops(workspace)
    drop.record_failure({"roads": "typo"})
    assert drop.is_processed({"roads": "typo"}) and not drop.is_processed({"roads": "fixed"})
    drop.record_success()
    write_text(workspace.root / "flights/monday/.DS_Store", "")
    assert find_drops(workspace)[0].is_processed({"roads": "other"})
    write_text(workspace.root / "flights/monday/b.jpg", "b")
    assert not find_drops(workspace)[0].is_processed()


def test_create_dataset_name_is_valid_and_unique():
    batch_names = ["june", "June", "june 1", "june-1", "洪水", "x" * 200, "x" * 201]
    names = {validate_name(_create_dataset_name(name, batch)) for name in ("a", "a" * 64) for batch in batch_names}
    assert len(names) == 2 * len(batch_names)


def test_map_folder_declares_every_map_option():
    properties = map_folder.parameters.properties
    assert all(properties[name]["description"] for name in MapOptions.model_fields)


@pytest.mark.parametrize("overrides", [["seed=5"], {"seed": 5}])
def test_apply_overrides_stay_only_after_success(workspace, overrides):
    original = workspace.params_file.read_text()
    with pytest.raises(InputError, match="no stage"), apply_overrides(workspace, overrides):
        raise InputError("no stage")
    assert workspace.params_file.read_text() == original
    with apply_overrides(workspace, overrides):
        pass
    assert workspace.params_file.read_text() == original.replace("seed: 0", "seed: 5")


def test_apply_overrides_failure_preserves_concurrent_edit(workspace):
    with pytest.raises(InputError), apply_overrides(workspace, ["seed=5"]):
        workspace.params_file.write_text("edited")
        raise InputError("failed")
    assert workspace.params_file.read_text() == "edited"


def test_sync_adds_inbox_to_released_deployments_once(workspace):
    path = workspace.root / "prefect.yaml"
    expected = read_yaml(path)
    released = read_yaml(path)
    del released["deployments"][2:], released["deployments"][1]["work_pool"]["work_queue_name"]
    YAML(typ="safe", pure=True).dump(released, path)
    assert group_queues(workspace) == [["default"]]
    for _ in range(2):
        sync_workspace(workspace)
        assert read_yaml(path) == expected
    assert group_queues(workspace) == [["default"], ["mapping"]]


def test_prepare_deployments_file_trigger_matches_only_own_pool(workspace):
    deployments = read_yaml(prepare_deployments_file(workspace, "overflight-1a"))["deployments"]
    assert deployments[-1]["triggers"][0]["match"] == {POOL_LABEL: "overflight-1a"}
