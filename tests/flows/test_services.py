"""The real MLflow store and Dask scheduler, without a pipeline."""

import pytest
from distributed import LocalCluster

from overflight.core.errors import InputError
from overflight_flows.services.cluster import map_on_cluster
from overflight_flows.tracking import store
from overflight_flows.tracking.runs import RunSpec, open_run


def test_log_scores_keys_differing_in_invalid_character_stay_distinct(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # MLflow sets this variable; monkeypatch restores it.
    experiment = store.open_experiment(tmp_path / "a b" / ".overflight", "slopes")
    with open_run(experiment, RunSpec("one", "0", {}, {"slopes": "0"})) as run:
        run.log_scores({"val": {"slope <5": 0.25, "slope >5": 0.5, "a&b": 1}})
    metrics = experiment.client.get_run(run.id).data.metrics
    assert sorted(metrics.values()) == [0.25, 0.5, 1] and metrics["val/a_b"] == 1


def test_resolve_tracking_uri_sqlite_uri_is_local_store(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_ENVIRONMENT_URI", "sqlite:///.overflight/mlflow/mlflow.db")
    state = tmp_path.resolve() / ".overflight"
    assert store.get_server_url() is None and store.resolve_tracking_uri(state) == store.prepare_local_store(state)


def test_map_on_cluster_too_few_worker_gpus_raises():
    cluster_options = {"processes": False, "host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, resources={"GPU": 1}, **cluster_options) as cluster,
        pytest.raises(InputError, match="GPU=2"),
    ):
        map_on_cluster(cluster.scheduler_address, "fit", print, [0], gpu_count=2)
