"""`overflight app` as a child process on loopback."""

import os
import subprocess
import sys
import time

import httpx

TIMEOUT_S = 120


class AppServer:
    """The app with `home_directory` as its home, `model` as its bundle and `arguments` on its command line."""

    def __init__(self, home_directory, model, *arguments):
        command = [sys.executable, "-m", "overflight", "app", "--no-browser", "--model", model, *arguments]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | {"HOME": str(home_directory)}
        )
        self.url = self.process.stdout.readline().strip()
        self.client = httpx.Client(base_url=self.url, timeout=TIMEOUT_S, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        self.client.close()

    def send_request(self, method, path, body=None):
        response = self.client.request(method, path, json=body)
        assert response.is_success, response.text
        return response.json()

    def wait_for_status(self, predicate=lambda status: not status["progress"]):
        """Return the first status of the incident at `url` that satisfies `predicate`, by default an idle one."""
        deadline = time.monotonic() + TIMEOUT_S
        while not predicate(status := self.send_request("GET", "status")):
            assert time.monotonic() < deadline, status
            time.sleep(0.05)
        return status
