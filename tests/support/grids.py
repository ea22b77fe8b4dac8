import csv
from pathlib import Path

# For the files of `toy.write_audit`. Nothing is trained, so a sweep takes a second.
EXISTING = """
datasets = "images"
methods = { name = "theirs", models = "models" }
pood = "pood"
clip = "none"
[attack]
steps = 4
filter = false
"""


def write_grid(more="", base=EXISTING):
    Path("grid.toml").write_text(f"{more}\n{base}")


def read_csv(path="sae-sweep/grid.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
