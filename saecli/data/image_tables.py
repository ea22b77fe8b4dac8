"""What tables and side files say of image files: the class and the split of each."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from posixpath import basename, dirname, splitext

from cil_export.common.errors import InputError, reading
from saecli.common.names import name_key
from saecli.data.dataset import split_named_in
from saecli.data.file_tree import FileTree, images_among
from saecli.data.label_files import numbered_labels
from saecli.data.label_tables import WHOLE_NUMBER
from saecli.data.labelled_files import LabelledFiles
from saecli.data.tables import (
    DELIMITED_SUFFIXES,
    PROBED_ROWS,
    TABLE_SUFFIXES,
    Column,
    Hints,
    Rows,
    choose_labels,
    flattened,
    one_hot,
    record_rows,
    row_splits,
    table_rows,
    titled_as_labels,
)

_FILE_TITLES = re.compile(r".*(file|path|image|img|photo).*|id|name")
_INDEX_TITLES = ("unnamed:0", "index")  # as pandas writes them
_SIDE_SUFFIXES = (".cls", ".txt", ".json")
_USUAL_LISTS = ("labels.txt", "classes.txt", "class_names.txt")
_LIST_NAME = re.compile(r"(id2)?(class|label|categor|synset)(y|ies|e?s)?(names?|words|map|list)?")


class Finder:
    """A table may give a path, a name or a stem."""

    def __init__(self, images: Sequence[str]) -> None:
        self.paths, self.by_name = set(images), defaultdict(list)
        self.parents = set(map(_parent, images)) - {""}
        for image in images:
            name = basename(image).casefold()
            self.by_name[name].append(image)
            self.by_name[name.rpartition(".")[0]].append(image)

    def knows(self, cell: str) -> bool:
        return basename(cell.replace("\\", "/")).casefold() in self.by_name

    def find(self, cell: str, table: str) -> str:
        path = cell.replace("\\", "/").removeprefix("./")
        beside = table[: table.rfind("/") + 1] + path
        if beside in self.paths:
            return beside
        matches = self.by_name.get(basename(path).casefold(), [])
        # A path from another machine may be wrong, but not about a split or a folder that is here.
        parent, split = _parent(path), split_named_in(dirname(path))
        if parent in self.parents:
            matches = [match for match in matches if _parent(match) == parent]
        if split:
            matches = [match for match in matches if split_named_in(dirname(match)) in ("", split)]
        of_own_split = [
            match for match in matches if split_named_in(match) == split_named_in(table)
        ]
        matches = of_own_split or matches
        if len(matches) > 1:
            raise ValueError(f"{cell!r} may be {matches[0]} or {matches[1]}; give whole paths")
        if not matches:
            raise ValueError(f"it lists {cell!r}, and there is no such image")
        return matches[0]


def _parent(path: str) -> str:
    return basename(dirname(path)).casefold()


class TableReader:
    def __init__(self, tree: FileTree, names: Sequence[str], hints: Hints, alone: bool) -> None:
        """`alone`: no folders give the classes, so side files and untitled columns may."""
        self.tree, self.hints, self.alone = tree, hints, alone
        images = images_among(names)
        self.finder = Finder(images)
        self.lists = [name for name in names if is_named_as_list(name)]
        image_of = {stem: image for image in images for stem in (image, splitext(image)[0])}
        stems = {name: splitext(name)[0] for name in names if name.lower().endswith(_SIDE_SUFFIXES)}
        self.sides = {name: image_of[stem] for name, stem in stems.items() if stem in image_of}

    def read_all(self, names: Sequence[str]) -> tuple[list[LabelledFiles], dict[str, InputError]]:
        """The tables that say something of the images, and why others can't be read."""
        failed: dict[str, InputError] = {}
        tables, columns = [], {}
        for name in (name for name in names if name not in self.sides):
            with self._trying(name, failed):
                suffix = splitext(name)[1].lower()
                rows = table_rows(self.tree.read(name), suffix, self.finder.knows)
                files, others = _file_columns(rows, self.finder)
                # A label list's numbers or names can be the stems of images too.
                is_list = name in self.lists and not any(map(_repeats, files + others))
                if files and (images_among(files[0].cells) or not is_list):
                    columns[name] = files, others
        self.lists = [name for name in self.lists if name not in columns]
        for name, (files, others) in columns.items():
            with self._trying(name, failed):
                tables.append(self._read(name, files, others, guess=self.alone))
        if self.alone and self.sides and not any(table.classes() for table in tables):
            with self._trying("side files", failed):
                paths, *others = self._side_columns()
                tables.append(self._read("side files", [paths], others, guess=False))
                tables[-1].tables += self.sides
        return [table for table in tables if table.classes() or [*table.splits] != [""]], failed

    @contextmanager
    def _trying(self, name: str, failed: dict[str, InputError]) -> Iterator[None]:
        try:
            with reading(self.tree.root / name, "a table of images and labels"):
                yield
        except InputError as error:
            failed[name] = error

    def _side_columns(self) -> list[Column]:
        """As one table: the images, and a column for each suffix or JSON key."""
        records: dict[str, dict[str, object]] = defaultdict(dict)
        for name, image in self.sides.items():
            with reading(self.tree.root / name, "an image's side file"):
                text, suffix = self.tree.read(name).decode("utf-8-sig"), splitext(name)[1].lower()
                cells = flattened(json.loads(text)) if suffix == ".json" else {suffix[1:]: text}
            records[image] |= cells
        columns = zip(*record_rows([*records.values()]), strict=True)
        others = [Column(title, [*map(str.strip, cells)]) for title, *cells in columns]
        return [Column("image", [*records]), *others]

    def _read(
        self, name: str, files: list[Column], others: list[Column], guess: bool
    ) -> LabelledFiles:
        """With `guess`, the only column left may hold the classes, whatever its title."""
        paths = _choose_files(name, files, self.finder, self.hints)
        images = [self.finder.find(cell, name) for cell in paths.cells]
        others = others + [c for c in files if c is not paths and not images_among(c.cells)]
        others = [c for c in others if any(c.cells) and c.key not in _INDEX_TITLES]
        classes, flags = one_hot(others, self.hints)
        free = [c for c in others if not self.hints.chooses(c) and c not in flags]
        split_columns, splits = row_splits([*free, *classes])
        columns = [column for column in (*others, *classes) if column not in split_columns]
        for position, column in enumerate(columns):
            with suppress(InputError):  # it matters only for the column that is chosen
                columns[position] = name_numbers(self.tree, name, self.lists, self.hints, column)
        is_table = name.lower().endswith(DELIMITED_SUFFIXES)
        plain = [column for column in columns if guess and (is_table or _repeats(column))]
        varied = [column for column in plain if len({*column.cells}) > 1]
        constant = plain[:1] if is_table else []
        otherwise = [column for column in classes if column in columns] or varied or constant
        labels, warnings = choose_labels(
            columns, titled_as_labels(columns), otherwise, self.hints, self.tree.root / name
        )
        table = LabelledFiles(tables=[name], warnings=warnings)
        roles = {paths.title: "files"} | {column.title: "splits" for column in split_columns}
        if labels:
            labels = name_numbers(self.tree, name, self.lists, self.hints, labels)
            roles[labels.title] = (
                f"classes (named in {labels.named_by})" if labels.named_by else "classes"
            )
            table.meanings |= labels.meanings
            table.tables.append(labels.named_by)
        table.columns += roles
        described = ", ".join(f"{role} in column {title!r}" for title, role in roles.items())
        table.layout.append(f"{name} with {described}")
        in_name = {*map(split_named_in, re.split(r"[\W_]", basename(name)))} - {""}
        own_split = split_named_in(name) if len(in_name) < 2 else ""  # not train_test.txt
        for row, image in enumerate(images):
            split = splits[row] if splits else own_split
            table.add(image, split, labels.cells[row] if labels else "")
        return table


def _file_columns(rows: Rows, finder: Finder) -> tuple[list[Column], list[Column]]:
    """The columns whose values are image files, and all the others. Both empty if none is."""
    known = [
        (number, column, cell)
        for number, row in enumerate(rows[:PROBED_ROWS])
        for column, cell in enumerate(row)
        if finder.knows(cell)
    ]
    whole_names = [cell for cell in known if images_among([cell[2]])]
    # A number or a word can be a stem by chance, so most of a column must be.
    hits = Counter(column for _, column, _ in whole_names or known)
    least = 1 if whole_names else (len(rows[:PROBED_ROWS]) - 1) / 2
    files = [column for column in sorted(hits) if hits[column] >= least]
    if not files:
        return [], []
    first = next(number for number, column, _ in whole_names or known if column in files)
    below = set() if whole_names else {cell for row in rows[first:] for cell in row if cell}
    # A row whose image is missing is still a row, and no heading.
    for above in reversed(rows[:first]):
        is_row = images_among(above) or below.intersection(above)
        if not is_row or titled_as_labels([Column(cell, ()) for cell in above]):
            break
        first -= 1
    titles = rows[first - 1] if first else [""] * len(rows[0])
    if any(titles) and not titles[0]:
        titles = ["index", *titles[1:]]
    columns = [
        Column(title or str(number + 1), [row[number] for row in rows[first:]])
        for number, title in enumerate(titles)
    ]
    return [columns[n] for n in files], [c for n, c in enumerate(columns) if n not in files]


def _choose_files(name: str, files: list[Column], finder: Finder, hints: Hints) -> Column:
    def fitness(column: Column) -> tuple[bool, bool, bool, int]:
        is_chosen = hints.chooses(column) and not titled_as_labels([column])
        different = {cell for cell in column.cells[:PROBED_ROWS] if finder.knows(cell)}
        is_likely = bool(_FILE_TITLES.fullmatch(column.key))
        return is_chosen, is_likely, not titled_as_labels([column]), len(different)

    def images(column: Column) -> list[str]:
        probed = filter(finder.knows, column.cells[:PROBED_ROWS])
        return [finder.find(cell, name) for cell in probed]

    best, *tied = (column for column in files if fitness(column) == max(map(fitness, files)))
    for rival in tied:
        if images(rival) != images(best):
            raise InputError(
                f"In {name}, it isn't clear which column names the images: {best.title!r} or "
                f"{rival.title!r}. Choose one, as in {hints.remedy(best)}."
            )
    return best


def _repeats(column: Column) -> bool:
    """As classes do, and captions or a label list's names don't."""
    cells = [*filter(None, column.cells)]
    return len({*cells}) < 0.9 * len(cells)


def is_named_as_list(name: str) -> bool:
    stem, suffix = splitext(basename(name).lower())
    return suffix in ("", *TABLE_SUFFIXES) and bool(_LIST_NAME.fullmatch(name_key(stem)))


def name_numbers(
    tree: FileTree, table: str, lists: Sequence[str], hints: Hints, column: Column
) -> Column:
    """The column with its numbers' meanings, if it holds numbers and something names them."""
    matches = [WHOLE_NUMBER.fullmatch(cell) for cell in {*column.cells} - {""}]
    readings = _readings(tree, table, lists) if all(matches) else []
    if not readings:
        return column
    origin, names = readings[0]
    for rival, reading_of_rival in readings:
        if reading_of_rival != names:
            raise InputError(
                f"In {tree.root}, both {origin} and {rival} may name the numbers in {table}, and "
                "they differ. Save the right list as labels.txt."
            )
    numbers = {match[0]: int(match[1]) for match in matches if match}
    if hints.known(numbers)[0] > hints.known(names.values())[0]:
        return column  # the models call their classes by these numbers
    if not names.keys() >= {*numbers.values()}:
        raise InputError(
            f"{tree.root / origin} doesn't name every label, counted from {min(names)}."
        )
    meanings = {cell: names[number] for cell, number in numbers.items()}
    return column._replace(meanings=meanings, named_by=origin)


def _readings(tree: FileTree, table: str, lists: Sequence[str]) -> list[tuple[str, dict[int, str]]]:
    """Of the lists in the table itself, or else beside it, or else at the top."""
    content = json.loads(tree.read(table)) if table.lower().endswith(".json") else None
    readings = []
    for key, value in content.items() if isinstance(content, dict) else ():
        with suppress(InputError):  # it may be the table
            if is_named_as_list(key):
                readings.append((table, numbered_labels(json.dumps(value), table)))
    near = [path for path in lists if dirname(path) == dirname(table)]
    near = near or [path for path in lists if not dirname(path)]
    usual = [path for name in _USUAL_LISTS for path in near if basename(path) == name]
    for name in () if readings else usual[:1] or near:
        with reading(tree.root / name, "a label list", "It must be text, saved as UTF-8."):
            text = tree.read(name).decode("utf-8-sig")
        readings.append((name, numbered_labels(text, tree.root / name)))
    return readings
