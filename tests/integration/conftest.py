import subprocess
import sys

import pytest

from overflight_flows.services.processes import terminate_process_tree

SERVER_SCRIPT = """
import pathlib, sys
from overflight_flows.services.prefect_server import connect_prefect
print(connect_prefect(pathlib.Path(sys.argv[1])), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    """The URL of a session-wide Prefect server, which saves each run the time to start one."""
    command = [sys.executable, "-c", SERVER_SCRIPT, tmp_path_factory.mktemp("prefect")]
    server_process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    yield server_process.stdout.readline().strip()
    terminate_process_tree(server_process)
