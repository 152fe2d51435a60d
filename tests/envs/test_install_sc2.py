"""The installer, against small archives served on loopback."""

import io
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from commarl.envs.battle import installation

SCRIPT = Path(__file__).parents[2] / "install_sc2.sh"
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not all(map(shutil.which, ("curl", "unzip", "zip"))),
    reason="needs Linux with curl, unzip and zip",
)


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        range_header = self.headers["Range"]
        server.requests.append((self.path, range_header))
        content = server.files[self.path]
        start = int(range_header[6:-1]) if range_header and server.supports_range else 0
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", len(content) - start)
        self.end_headers()
        self.wfile.write(content[start : server.truncate_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    executable = tmp_path / "source/StarCraftII/Versions/Base75689/SC2_x64"
    executable.parent.mkdir(parents=True)
    executable.write_text("the game")
    subprocess.run(["zip", "-qr", "-P", "iagreetotheeula", "game.zip", "StarCraftII"], cwd="source", check=True)
    maps = io.BytesIO()
    with zipfile.ZipFile(maps, "w") as archive:
        archive.writestr("smacv2-1/README.md", "not a map")
        for name in ("3m", "8m", "32x32_flat"):
            archive.writestr(f"smacv2-1/smacv2/env/starcraft2/maps/SMAC_Maps/{name}.SC2Map", name)

    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files = {"/game": Path("source/game.zip").read_bytes(), "/maps": maps.getvalue()}
        server.requests = []
        server.truncate_at = None
        server.supports_range = True
        for name in ("game", "maps"):
            monkeypatch.setenv(f"SC2_{name.upper()}_URL", f"http://127.0.0.1:{server.server_port}/{name}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("SC2PATH", str(tmp_path / "my [game]"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def run_installer(*arguments, answer=""):
    result = subprocess.run([SCRIPT, *arguments], input=answer, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def read_installed_files():
    directory = Path(os.environ["SC2PATH"])
    return {path.name: path.read_text() for path in directory.rglob("*") if path.is_file()}


EXPECTED_FILES = {"SC2_x64": "the game", "3m.SC2Map": "3m", "8m.SC2Map": "8m", "32x32_flat.SC2Map": "32x32_flat"}


@pytest.mark.parametrize("answer", ["", "n\n", "yes, but\n"])
def test_nothing_happens_without_consent(mirror, answer):
    status, output = run_installer(answer=answer)
    assert status == 1 and "AI_AND_MACHINE_LEARNING_LICENSE" in output
    assert not mirror.requests and not installation.get_game_directory().exists()


def test_installs_the_files_that_the_adapter_needs_and_is_idempotent(mirror):
    assert run_installer(answer="Yes\r\n")[0] == 0
    assert read_installed_files() == EXPECTED_FILES
    assert installation.get_game_version() == "4.10"
    installation.require_map(installation.SMACV2_MAP)

    assert run_installer()[0] == 0
    assert len(mirror.requests) == 2 and read_installed_files() == EXPECTED_FILES


@pytest.mark.parametrize("supports_range", [True, False])
def test_interrupted_download_resumes(mirror, supports_range):
    mirror.truncate_at = 300
    status, output = run_installer("--accept-licence")
    assert status == 1 and "again to resume" in output

    mirror.truncate_at = None
    mirror.supports_range = supports_range
    assert run_installer("--accept-licence")[0] == 0
    assert mirror.requests[1] == ("/game", "bytes=300-")
    assert len(mirror.requests) == (3 if supports_range else 4) and read_installed_files() == EXPECTED_FILES


def test_corrupt_archive_is_not_treated_as_an_installation(mirror):
    valid_archive = mirror.files["/game"]
    offset = valid_archive.index(b"PK\x01\x02") - 20  # within the last file's data
    mirror.files["/game"] = valid_archive[:offset] + bytes([valid_archive[offset] ^ 1]) + valid_archive[offset + 1 :]
    status, output = run_installer("--accept-licence")
    assert status == 1 and "damaged" in output

    mirror.files["/game"] = valid_archive
    assert run_installer("--accept-licence")[0] == 0
    assert read_installed_files() == EXPECTED_FILES


def test_existing_installation_gets_missing_maps_and_keeps_its_files(mirror, tmp_path):
    for name in ("Versions/Base69232/SC2_x64", "Maps/SMAC_Maps/3m.SC2Map"):
        (tmp_path / "old" / name).parent.mkdir(parents=True)
        (tmp_path / "old" / name).write_text("mine")

    status, output = run_installer("old")

    assert status == 0 and f"export SC2PATH={tmp_path}/old" in output
    assert mirror.requests == [("/maps", None)]
    assert [path.read_text() for path in sorted(Path("old").rglob("*.SC2Map"))] == ["32x32_flat", "mine", "8m"]
