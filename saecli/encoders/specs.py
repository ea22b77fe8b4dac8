"""How --clip names an encoder. Imports no torch."""

from pathlib import Path

DEFAULT_CLIP = "ViT-B-32:laion2b_s34b_b79k"
SIGLIP = "hf-hub:google/siglip-base-patch16-224"
NO_CLIP = "none"


def portable_clip(spec: str, folder: Path = Path()) -> str:
    """The same CLIP, spelled so that it holds from any working directory."""
    kind, _, place = spec.partition(":")
    path = folder / Path(place).expanduser()
    return f"{kind}:{path.resolve()}" if place and path.exists() else spec
