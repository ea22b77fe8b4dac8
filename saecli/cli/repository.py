"""What `init` writes into a team's git repository beside the settings."""

import json
import re
import subprocess
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from cil_export.common.files import write_atomically
from saecli.common.inputs import read_text

IGNORE_FILE = Path(".gitignore")


def _git(folder: str, *words: str) -> str:
    """Empty if git has no answer, or isn't there."""
    try:
        done = subprocess.run(["git", "-C", folder, *words], capture_output=True, text=True)
    except OSError:
        return ""
    return "" if done.returncode else done.stdout.strip()


def default_branch() -> str:
    remote = _git(".", "symbolic-ref", "--short", "refs/remotes/origin/HEAD").partition("/")[2]
    return remote or _git(".", "symbolic-ref", "--short", "HEAD") or "main"


def installed_from() -> str | None:
    """Where pip on another machine finds this very saecli. It never holds a password."""
    origin = json.loads(distribution("saecli").read_text("direct_url.json") or "{}")
    url, commit = origin.get("url", ""), origin.get("vcs_info", {}).get("commit_id")
    if url.startswith("file:"):  # a clone, as a rule
        folder = url2pathname(urlsplit(url).path)
        url, commit = (
            _git(folder, "remote", "get-url", "origin"),
            commit or _git(folder, "rev-parse", "HEAD"),
        )
    parts = urlsplit(re.sub(r"^(?:ssh://)?git@([^:/]+)[:/]", r"https://\1/", url))
    if parts.scheme != "https":
        return None
    public = f"https://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return f"git+{public}@{commit}" if commit else public


def ignore(patterns: Sequence[str]) -> bool:
    """Whether the repository's list lacked any of them."""
    if not _git(".", "rev-parse", "--git-dir"):
        return False
    has_text = IGNORE_FILE.exists() and IGNORE_FILE.stat().st_size
    known = read_text(IGNORE_FILE, "a list of files for git to ignore") if has_text else ""
    missing = [pattern for pattern in patterns if pattern not in known.splitlines()]
    if missing:
        added = "\n".join(["", "# saecli's work", *missing, ""])
        before = IGNORE_FILE.read_bytes() if has_text else b""
        write_atomically(IGNORE_FILE, before + (added if before else added[1:]).encode())
    return bool(missing)
