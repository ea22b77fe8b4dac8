"""The data sets known by name: fetched once, verified, and kept in the user's cache."""

from dataclasses import dataclass
from pathlib import Path

from cil_export.common.errors import InputError, describe
from cil_export.common.events import Listener, Progress
from saecli.common.cache import cache_folder

RETRIES = 3


@dataclass(frozen=True)
class Download:
    url: str
    md5: str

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
    "tinyimagenet": Download(
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de"
    ),
}


def fetch(download: Download, listener: Listener) -> Path:
    import pooch

    path = download.path

    def attempt(*arguments: object) -> None:
        bar = _Bar(path.name, listener)
        pooch.HTTPDownloader(progressbar=bar, chunk_size=2**18, timeout=30)(*arguments)

    checksums, addresses = {path.name: f"md5:{download.md5}"}, {path.name: download.url}
    files = pooch.Pooch(path.parent, "", checksums, addresses, retry_if_failed=RETRIES)
    pooch.get_logger().setLevel("WARNING")
    try:
        files.fetch(path.name, downloader=attempt)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{download.url} couldn't be downloaded: {describe(error)}. Fetch it another way, "
            f"then save it as {path} or give its path in place of the name."
        ) from error
    return path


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
