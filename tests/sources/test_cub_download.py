import hashlib
import random
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Event, Thread

import pytest
from filelock import FileLock

from hcbm.cli import main
from hcbm.sources.cub import download

CONTENT = random.Random(0).randbytes(300_000)
ARCHIVE, PART = "CUB_200_2011.tgz", "CUB_200_2011.tgz.part"


class Publisher(BaseHTTPRequestHandler):
    """Sends visitors on to where the file is kept, as data repositories do."""

    def do_GET(self):
        server, asked = self.server, self.headers["Range"]
        if self.path != "/kept":
            return self.answer(302 if self.path == "/cub" else 404, Location="/kept")
        server.asked.append(asked)
        start = int(asked.removeprefix("bytes=").rstrip("-")) if asked and server.ranges else 0
        if start >= len(server.content):
            return self.answer(416)
        self.answer(206 if start else 200, len(server.content) - start)
        self.wfile.write(server.content[start : server.stop_at])
        return server.awake.wait(10)

    def answer(self, status, length=0, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """It takes the publisher's place in every test here, so none can leave this machine."""
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.content, server.stop_at, server.ranges, server.asked = CONTENT, None, True, []
        server.address, server.awake = f"http://127.0.0.1:{server.server_port}", Event()
        server.awake.set()
        monkeypatch.setattr(download, "URL", f"{server.address}/cub")
        monkeypatch.setattr(download, "MD5", hashlib.md5(CONTENT).hexdigest())
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.chdir(tmp_path)
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.awake.set()
        server.shutdown()


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("CUB*")}


def test_it_downloads_once_and_says_how_to_use_the_file(server, tmp_path, capsys):
    for _ in range(2):
        assert main(["download", "cub", "--out", "my data"]) == 0
        assert f"hcbm inspect 'my data/{ARCHIVE}'" in capsys.readouterr().out
    assert files(tmp_path / "my data") == {ARCHIVE: CONTENT}
    assert server.asked == [None]


@pytest.mark.parametrize("ranges", [True, False], ids=["resumes", "server starts again"])
@pytest.mark.parametrize("cause", ["closed early", "timed out"])
def test_a_broken_download_is_finished(server, tmp_path, capsys, monkeypatch, ranges, cause):
    server.stop_at, server.ranges = 100_000, ranges
    with monkeypatch.context() as patch:
        if cause == "timed out":
            patch.setattr(download, "PATIENCE", 1)
            server.awake.clear()
        assert main(["download", "cub"]) == 1
    assert f"{cause}. The same command goes on" in capsys.readouterr().err
    assert files(tmp_path) == {PART: CONTENT[:100_000]}

    server.stop_at = None
    server.awake.set()
    assert main(["download", "cub"]) == 0
    assert files(tmp_path) == {ARCHIVE: CONTENT}
    assert server.asked == [None, "bytes=100000-"]


def test_a_whole_file_that_was_not_yet_checked_is_accepted(tmp_path):
    (tmp_path / PART).write_bytes(CONTENT)
    assert main(["download", "cub"]) == 0
    assert files(tmp_path) == {ARCHIVE: CONTENT}


def test_a_wrong_download_is_deleted(server, tmp_path, capsys):
    server.content = b"<html>Please sign in</html>"
    assert main(["download", "cub"]) == 1
    assert f"not the publisher's {download.MD5}" in capsys.readouterr().err
    assert not files(tmp_path)


def test_another_file_of_that_name_is_left_alone(server, tmp_path, capsys):
    (tmp_path / ARCHIVE).write_bytes(b"mine")
    assert main(["download", "cub"]) == 1
    assert "exists, but its MD5 sum is not the publisher's" in capsys.readouterr().err
    assert files(tmp_path) == {ARCHIVE: b"mine"}
    assert not server.asked


def test_a_refusal_keeps_what_has_arrived(server, tmp_path, capsys):
    (tmp_path / PART).write_bytes(CONTENT[:10])
    assert main(["download", "cub", "--url", f"{server.address}/moved"]) == 1
    assert "/moved answered 404 Not Found" in capsys.readouterr().err
    assert files(tmp_path) == {PART: CONTENT[:10]}


def test_two_downloads_do_not_share_a_file(server, tmp_path, capsys):
    with FileLock(tmp_path / f".{ARCHIVE}.lock"):
        assert main(["download", "cub"]) == 1
    assert "Another download" in capsys.readouterr().err
    assert not server.asked


@pytest.mark.parametrize(
    ("flag", "message"), [("--url", "--url must begin with"), ("--out", "--out must be a folder")]
)
def test_bad_options_are_refused_by_name(server, tmp_path, capsys, flag, message):
    (tmp_path / "notes.txt").touch()
    assert main(["download", "cub", flag, "notes.txt"]) == 1
    assert message in capsys.readouterr().err
    assert not server.asked
