"""The tutorials' commands run and print the documented output. A documented line that ends in "..." is a prefix."""

import re
import shlex

import pytest
from safetensors import safe_open

from support.workspace_runner import CHECKOUT, WorkspaceRunner


def run_tutorial(workspace: WorkspaceRunner, page):
    """Run the console commands of the docs file `page`, starting in the empty directory of `workspace`."""
    text = "".join(re.findall(r"```console\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL))
    steps = [step.splitlines() for step in text.split("$ ")[1:]]
    workspace.root = workspace.directory
    for command, *expected_lines in steps:
        if command.startswith("cd "):
            workspace.root /= command.removeprefix("cd ")
            continue
        lines = workspace.run_command(*shlex.split(command)).splitlines()
        for expected_line in expected_lines:
            assert any(
                expected_line == actual_line
                or (expected_line[-3:] == "..." and actual_line.startswith(expected_line[:-3]))
                for actual_line in lines
            ), lines
    return len(steps)


def test_flight_tutorial_writes_briefing(tmp_path):
    assert run_tutorial(WorkspaceRunner(tmp_path).install_package("wheel"), "tutorial-flight.md") == 10
    assert (tmp_path / "result/situation.kmz").exists()


@pytest.mark.slow
def test_model_tutorial_registers_model(tmp_path, prefect_url):
    workspace = WorkspaceRunner(tmp_path)
    workspace.env["PREFECT_API_URL"] = prefect_url
    assert run_tutorial(workspace, "tutorial-model.md") == 14
    assert workspace.read_json("reports/land/metrics.json")["test"]["miou"] > 0.5
    first_version, second_version = workspace.read_json("../compared/metrics.json").values()
    assert second_version["miou"] > first_version["miou"]
    with safe_open(workspace.root / "models/land/student/weights.safetensors", "np") as weights:
        assert not [name for name in weights.keys() if "transformer" in name]  # noqa: SIM118
    assert sum(file.stat().st_size for file in workspace.root.glob("models/land/**/*.*")) < 35e6
