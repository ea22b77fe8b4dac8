"""Whether folders or tables give the classes of image files, and where the two disagree."""

import re
from collections import Counter
from collections.abc import Sequence
from posixpath import basename, dirname

from cil_export.common.errors import InputError, reading
from saecli.common.names import name_key
from saecli.data.dataset import numbered, split_named_in
from saecli.data.file_tree import FileTree, images_among
from saecli.data.image_tables import TableReader
from saecli.data.labelled_files import ANNOTATIONS, LabelledFiles, folder_labels
from saecli.data.tables import DELIMITED_SUFFIXES, TABLE_SUFFIXES, Hints

_SHARD = re.compile(r"(?i).*(part|batch|shard|chunk|images)[ _-]?\d+")


def labelled_files(
    tree: FileTree, names: list[str], hints: Hints, only: str | None = None
) -> LabelledFiles:
    """`only` is the table that the user named."""
    tables = [n for n in names if n.lower().endswith(TABLE_SUFFIXES) and basename(n) != ANNOTATIONS]
    homes = {dirname(image) for image in images_among(names)} - {""}
    if not any(table.lower().endswith(DELIMITED_SUFFIXES) for table in tables):
        homes = {home.removesuffix("/images") for home in homes}
    parts = {part for home in homes for part in home.split("/")}
    folders = sorted(part for part in parts if not split_named_in(part))
    last = {basename(home) for home in homes} & {*folders}
    may_be_classes = sum(not _SHARD.fullmatch(part) for part in last) > 1
    is_asked = bool(only or hints.chosen)
    if len(names) == len(images_among(names)):
        return folder_labels(tree, names)
    if may_be_classes:  # tables inside them hold boxes and the like
        tables = [table for table in tables if dirname(table) not in homes]
    # The models' classes show whether they are, or are sites or days.
    if may_be_classes and not is_asked and (hints.known(folders)[0] or not hints.classes()):
        reader = TableReader(tree, names, hints._replace(classes=lambda: folders), alone=False)
        listed = _read_together(reader, tables, only)
    else:
        reader = TableReader(tree, names, hints, alone=True)
        listed = _read_together(reader, [only] if only else tables, only)
        if only and may_be_classes and not listed.classes():
            for labels in listed.splits.values():
                labels.update({image: basename(dirname(image)) for image in labels})
        classes = [listed.meanings.get(label, label) for label in listed.classes()]
        if classes and (is_asked or not may_be_classes or hints.known(classes)[0]):
            return listed
    if only:
        raise InputError(
            f"{tree.root / only} needs a column of the image files beside it, and their labels."
        )
    return _checked(tree, folder_labels(tree, names), listed)


def _read_together(reader: TableReader, names: Sequence[str], only: str | None) -> LabelledFiles:
    tables, failed = reader.read_all(names)
    together, labelling = LabelledFiles(), [table for table in tables if table.classes()]
    for name, error in failed.items():
        # Any text or JSON may lie among images, but a split or a lone table must not be lost.
        is_lone = not labelling and name.lower().endswith(DELIMITED_SUFFIXES)
        is_split = split_named_in(name) and (labelling or reader.hints.classes())
        if reader.alone and (only or is_lone or is_split):
            raise error
        together.warnings.append(f"{error} It is not used.")
    has_others = not reader.alone or not all(map(_may_be_made_up, labelling))
    for table in labelling if reader.alone and labelling else tables:
        origin = reader.tree.root / table.tables[0]
        if has_others and _may_be_made_up(table):
            together.warnings.append(
                f"{origin} is not used, as it may be a sample of answers: it names no split, and "
                "has one class or only test images. To use it, name it as the data set."
            )
            continue
        try:
            with reading(origin, "a table of images and labels"):
                together.absorb(table)
        except InputError as error:
            if reader.alone:
                raise
            together.warnings.append(str(error))
    for label_of in together.splits.values():
        labels, spellings = numbered([*label_of.values()])
        for image, label in zip(label_of, labels, strict=True):
            label_of[image] = spellings[label] if label >= 0 else ""
    in_folders = {image: split_named_in(dirname(image)) for image in together.splits.get("", ())}
    if reader.alone and [*together.splits] == [""] and all(in_folders.values()):
        together.split_by(in_folders)
    return together


def _may_be_made_up(table: LabelledFiles) -> bool:
    if [*table.splits] != [""] or not table.classes():
        return False
    is_test = all(split_named_in(dirname(image)) == "test" for image in table.splits[""])
    return is_test or len(table.classes()) == 1


def _checked(tree: FileTree, files: LabelledFiles, listed: LabelledFiles) -> LabelledFiles:
    """Tables add the splits and classes that folders lack. Where both speak, the folders hold."""
    files.take_notes(listed)
    said = {
        image: (split, listed.meanings.get(label, label))
        for split, labels in sorted(listed.splits.items())
        for image, label in labels.items()
    }
    if "" in files.splits and listed.splits.keys() & {"test", "val"} and not listed.leaked():
        files.split_by({image: split for image, (split, _) in said.items()})
    named = {name_key(folder): folder for folder in files.classes()}
    differing = []
    for split, folder_of in files.splits.items():
        pairs = Counter((said[image][1], folder_of[image]) for image in folder_of if image in said)
        # A label that names no folder, such as a number, stands for the one that most of it is in.
        usual = dict(pair for pair, _ in reversed(pairs.most_common()))
        for image, folder in folder_of.items() if pairs else ():
            its_split, label = said.get(image, ("", ""))
            folder_of[image] = folder or named.get(name_key(label), label)
            is_misfiled = label and folder and named.get(name_key(label), usual[label]) != folder
            is_moved = split and its_split and (split == "train") != (its_split == "train")
            if image not in said or is_misfiled or is_moved:
                differing.append(image)
    if differing:
        files.warnings.append(
            f"In {tree.root}, {listed.tables[0]} disagrees with the folders: {len(differing):,} "
            f"images, such as {differing[0]}, have another class or split there, or no row. The "
            "folders hold. To go by the table, name it as the data set."
        )
    leaked = listed.leaked()
    if leaked:
        files.warnings.append(f"The tables' splits aren't used, as {leaked[0]} is in several.")
    return files
