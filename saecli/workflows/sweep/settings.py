"""Where a sweep writes. Imports no torch."""

from pathlib import Path

DEFAULT_FOLDER = Path("sae-sweep")
