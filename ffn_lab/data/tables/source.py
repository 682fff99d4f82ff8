"""A table as a source: its target, its features, and what the training split says of them."""

from pathlib import Path

import numpy as np

from ffn_lab.config import DataConfig
from ffn_lab.data import targets
from ffn_lab.data.rows import InMemory, Source, Split
from ffn_lab.data.tables import file as table_file
from ffn_lab.data.tables.columns import Features
from ffn_lab.data.tables.file import Cells, TableFile
from ffn_lab.data.tables.values import Reader, Values
from ffn_lab.errors import InputError
from ffn_lab.records.spec import DataSpec

_MOST_NUMBERED_CLASSES = 20


def load(path: Path, config: DataConfig, known: DataSpec | None) -> Source:
    """With `known`, the columns are those of a trained model."""
    table = _read(path, config, known)
    if config.target is None:
        raise InputError(f"Name the column of {path} to predict, with --target. {table.listing()}")
    reader, target = Reader(table, config), table.column(config.target, "the target")
    task = targets.task_of(config.task, known)
    if task == "auto" and any(table.find(name) is target for name in config.categorical):
        task = "classification"
    rows, labels, classes = _target(table, reader, target, task)
    cautions = []
    if len(rows) < len(table.lines):
        lost = np.setdiff1d(np.arange(len(table.lines)), rows)
        places = ", ".join(map(table.place, lost[:5])) + ", ..." * (len(lost) > 5)
        cautions.append(f"{len(lost):,} row(s) with no {target.name} are left out: {places}.")
    notes, units = list(table.notes), None
    name = config.group or config.time
    apart = table.column(name, "to split by") if name and (not known or table.find(name)) else None
    if apart:
        units = _units(table, reader, apart, rows, is_time=bool(config.time))
        how = (
            "earliest rows for training, latest for the test" if config.time else "no group is cut"
        )
        notes.append(f"The splits go by {apart.name} ({how}). It is no input.")
    if known:
        features = _known_features(table, reader, known)
    else:
        features = _features(table, reader, config, [target, *filter(None, [apart])])
        notes += [f"Left out: {', '.join(config.ignore)}."] * bool(config.ignore)
    return Source(
        path.name,
        str(path),
        classes,
        # The rows become numbers once the training split is known.
        Split.whole(InMemory(np.empty(0)), labels, index=rows),
        features=features,
        target=target.name,
        units=units,
        notes=tuple(notes),
        cautions=(*cautions, *reader.cautions),
    )


def features_for(path: Path, config: DataConfig, known: DataSpec) -> tuple[Features, list[str]]:
    """The columns that a trained model reads, and notes on the file."""
    table = _read(path, config, known)
    return _known_features(table, Reader(table, config), known), table.notes


def _read(path: Path, config: DataConfig, known: DataSpec | None) -> TableFile:
    wanted = [column.name for column in known.columns] if known else []
    return table_file.read(path, [*wanted, *filter(None, [config.target])], config.ignore)


def _target(
    table: TableFile, reader: Reader, cells: Cells, task: str
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """The rows that have a target, their labels, and the classes."""
    kind = "number" if task == "regression" else None
    if task == "classification" and not reader.is_all_numbers(cells):
        kind = "category"
    values = reader.values(cells, kind)
    if values.kind == "date":
        values = reader.values(cells, "category")
    rows = np.flatnonzero(~values.is_missing)
    if not len(rows):
        raise InputError(f"The column {cells.name} of {table.path} is empty.")
    if values.kind == "number":
        return rows, *targets.from_numbers(values.rows[rows], task, _MOST_NUMBERED_CLASSES)
    labels, classes = targets.from_names(cells.texts.to_pylist(), cells.codes[rows])
    if task == "auto" and len(classes) > max(_MOST_NUMBERED_CLASSES, len(rows) / 2):
        raise InputError(
            f"{cells.name} has {len(classes):,} different texts in {len(rows):,} rows, such as "
            f"“{classes[0][:60]}”. Check --target; if these are classes, add "
            "--set data.task=classification."
        )
    return rows, labels, classes


def _units(
    table: TableFile, reader: Reader, cells: Cells, rows: np.ndarray, is_time: bool
) -> np.ndarray:
    values = reader.values(cells, None if is_time else "category")
    if is_time and values.kind == "category":
        raise InputError(
            f"data.time needs dates or numbers, and {cells.name} holds “{cells.text(0)[:60]}”."
        )
    if (lacking := values.is_missing[rows]).any():
        raise InputError(
            f"{table.path}, {table.place(rows[lacking.argmax()])} has no {cells.name}, so it "
            "belongs to no split. Fill it in, or remove the row."
        )
    return values.rows


def _features(table: TableFile, reader: Reader, config: DataConfig, used: list[Cells]) -> Features:
    left_out = {cells.name for cells in used}
    left_out |= {table.column(name, "to leave out").name for name in config.ignore}
    categorical = {table.column(name, "named as categorical").name for name in config.categorical}
    columns: list[Values] = [
        reader.values(cells, "category" if cells.name in categorical else None)
        for cells in table.columns
        if cells.name not in left_out
    ]
    if not columns:
        raise InputError(f"{table.path} has no column left to learn from. {table.listing()}")
    return Features(columns, table.place)


def _known_features(table: TableFile, reader: Reader, known: DataSpec) -> Features:
    columns = [
        reader.values(table.column(column.name, "which the model reads"), column.kind)
        for column in known.columns
    ]
    return Features(columns, table.place)
