"""The data sets known by name: fetched once, verified, and kept in the user's cache."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import pooch

from cil_export.common.errors import InputError, describe
from cil_export.common.events import Listener, Progress
from saecli.common.cache import cache_folder


@dataclass(frozen=True)
class Download:
    url: str
    md5: str | None = None
    # Where no checksum is published: the zip's own checksums, and this many images.
    images: int = 0

    @property
    def path(self) -> Path:
        return cache_folder("datasets") / self.url.rpartition("/")[2]


KNOWN = {
    "cifar100": Download(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        "eb9058c3a382ffc7106e4002c42a8d85",
    ),
    "cifar10": Download(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        "c58f30108f718f92721af3b95e74349a",
    ),
    "tinyimagenet": Download("http://cs231n.stanford.edu/tiny-imagenet-200.zip", images=100_000),
}


def fetch(download: Download, listener: Listener) -> Path:
    path = download.path
    http = pooch.HTTPDownloader(progressbar=_Bar(path.name, listener), chunk_size=2**18, timeout=30)

    def verified(url: str, output: str, registry: object) -> None:
        http(url, output, registry)
        if download.md5 is None:
            _verify_zip(Path(output), download.images)

    pooch.get_logger().setLevel("WARNING")
    known_hash = download.md5 and f"md5:{download.md5}"
    try:
        pooch.retrieve(download.url, known_hash, path.name, path.parent, downloader=verified)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{download.url} couldn't be downloaded: {describe(error)}. Fetch it another way, "
            f"then save it as {path} or give its path in place of the name."
        ) from error
    return path


def _verify_zip(path: Path, images: int) -> None:
    with zipfile.ZipFile(path) as archive:
        found = sum("/train/" in name and name.endswith(".JPEG") for name in archive.namelist())
        if found != images or archive.testzip():
            raise ValueError(f"the archive is damaged, or lacks its {images:,} training images")


@dataclass
class _Bar:
    """The part of tqdm's interface that pooch uses."""

    name: str
    listener: Listener
    total: int = 0
    done: int = 0

    def update(self, size: int) -> None:
        self.done += size
        self.listener(Progress(f"Downloading {self.name}", self.done, max(self.total, self.done)))

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        pass
