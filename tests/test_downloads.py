import hashlib
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest

from saecli import InputError, Progress, load_images
from saecli.data.downloads import KNOWN, Download
from saecli.workflows.apply import to_png
from tests.support import toy


class Handler(SimpleHTTPRequestHandler):
    failures_left = 0

    def do_GET(self):
        Handler.failures_left -= 1
        if Handler.failures_left >= 0:
            self.send_error(503)
        else:
            super().do_GET()


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Makes the name cifar100 stand for a zip of four images on a loopback server."""
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with zipfile.ZipFile("set.zip", "w") as archive:
        for n, pixels in enumerate(toy.pixels_of(toy.images(1))[:4]):
            archive.writestr(f"set/train/class{n % 2}/{n}.JPEG", to_png(pixels))
    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/set.zip"
    right = hashlib.md5(Path("set.zip").read_bytes()).hexdigest()
    yield lambda md5=right: monkeypatch.setitem(KNOWN, "cifar100", Download(url, md5))
    server.shutdown()
    server.server_close()


def test_it_is_fetched_once_with_progress(offer):
    offer()
    events = []
    assert len(load_images("CIFAR-100", "train", listener=events.append)) == 4
    size = Path("set.zip").stat().st_size
    assert Progress("Downloading set.zip", size, size) in events
    Path("set.zip").unlink()
    assert len(load_images("cifar100", "train")) == 4


def test_a_download_that_fails_its_check_is_not_kept(offer):
    offer("0" * 32)
    with pytest.raises(InputError, match="couldn't be downloaded"):
        load_images("cifar100")
    assert not list(Path("cache/datasets").iterdir())


def test_when_it_cant_be_fetched_the_manual_route_works(offer):
    offer()
    Path("set.zip").rename("by-hand.zip")
    with pytest.raises(InputError, match=r"save it as .*cache/datasets/set\.zip"):
        load_images("cifar100")
    Path("by-hand.zip").rename("cache/datasets/set.zip")
    assert len(load_images("cifar100", "train")) == 4


def test_a_failed_download_is_tried_again(offer, monkeypatch):
    offer()
    monkeypatch.setattr(Handler, "failures_left", 2)
    assert len(load_images("cifar100", "train")) == 4
