"""CI's installation of the SMAC clients. git's `insteadOf` redirects their repositories to local mocks."""

import os
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import ROOT


@pytest.fixture
def run_installation(tmp_path):
    """The script's Python is a fake that prints its arguments and exits with `pip_status`."""

    def run_script(base_url, pip_status=0, timeout_seconds=15):
        fake_python = tmp_path / "python"
        fake_python.write_text(f'#!/bin/sh\necho "$@"\nexit {pip_status}\n')
        fake_python.chmod(0o755)
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{base_url}/.insteadOf",
            "GIT_CONFIG_VALUE_0": "https://",
        }
        command = [ROOT / ".ci/install_clients.sh", fake_python, str(timeout_seconds)]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=30)

    return run_script


@pytest.fixture
def mirror_url(tmp_path):
    for name in ("smac", "smacv2"):
        subprocess.run(["git", "init", "--quiet", "--bare", tmp_path / f"github.com/oxwhirl/{name}.git"], check=True)
    return tmp_path.as_uri()


def test_clients_are_installed_at_pinned_versions_when_reachable(run_installation, mirror_url):
    result = run_installation(mirror_url)

    pip_arguments = " ".join(re.findall(r"-m pip install (.*)", result.stdout)).split()
    requirements = [argument for argument in pip_arguments if not argument.startswith("--")]
    assert result.returncode == 0
    assert "SKIPPED" not in result.stdout
    assert sum(requirement.startswith("git+") for requirement in requirements) == 2
    assert all(re.search(r"(==[\d.]+|@[0-9a-f]{40})$", requirement) for requirement in requirements)


def test_pip_failure_is_an_error(run_installation, mirror_url):
    assert run_installation(mirror_url, pip_status=3).returncode == 3


@pytest.mark.parametrize(("accepts_connections", "expected_cause"), [(False, "Failed to connect"), (True, "timed out")])
def test_unreachable_server_skips_the_installation(run_installation, accepts_connections, expected_cause):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        timeout_seconds = 15
        if accepts_connections:
            server.listen()
            timeout_seconds = 1
        result = run_installation(f"http://127.0.0.1:{server.getsockname()[1]}", timeout_seconds=timeout_seconds)

    assert result.returncode == 0
    assert re.match(f"SKIPPED: .*smac.git is unreachable .*{expected_cause}", result.stdout)
    assert "pip" not in result.stdout


@pytest.mark.parametrize(("http_status", "expects_skip"), [(403, True), (503, True), (401, False), (404, False)])
def test_blocked_server_is_skipped_and_missing_repository_is_an_error(run_installation, http_status, expects_skip):
    class ErrorHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(http_status)

    with HTTPServer(("127.0.0.1", 0), ErrorHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        result = run_installation(f"http://127.0.0.1:{server.server_port}")
        server.shutdown()

    assert ("SKIPPED" in result.stdout) == expects_skip
    assert (result.returncode == 0) == expects_skip
    assert "pip" not in result.stdout
