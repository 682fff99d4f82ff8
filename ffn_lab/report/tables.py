"""Rows of text as Markdown and CSV, in which a user's text stays text."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Sequence

from ffn_lab.store.answers import Classified, Continued, Estimated, Predictions
from ffn_lab.store.run import Scores

_FORMULA = re.compile(r"\s*[=+\-@](?<!^-)|-(?![\d.]+\Z)")  # A class may be named -1.


def scores(values: Scores) -> str:
    """A split's scores in words."""
    if values.perplexity is not None:
        bits = f"{values.bits_per_byte:.4f} bits per byte, " if values.bits_per_byte else ""
        return (
            f"loss {values.loss:.4f}, perplexity {values.perplexity:.2f}, {bits}"
            f"on {values.examples:,} tokens"
        )
    forms = {"accuracy": "accuracy {:.2%}", "balanced_accuracy": "balanced accuracy {:.2%}"}
    forms |= {"rmse": "RMSE {:.5g}", "loss": "loss {:.4f}", "examples": "on {:,} examples"}
    known = {name: value for name, value in values if value is not None}
    return ", ".join(form.format(known[name]) for name, form in forms.items() if name in known)


def predictions(result: Predictions) -> str:
    """As CSV, with a column for each class's probability."""

    def cells(row: Classified | Estimated | Continued) -> dict[str, object]:
        if not isinstance(row, Classified):
            return dict(row)
        chances = {f"p({name})": chance for name, chance in row.probabilities.items()}
        return {"input": row.input, "class": row.name, **chances}

    digits = 13 if isinstance(result.predictions[0], Estimated) else 8  # A Unix time has ten.
    rows = [[rounded(cell, digits) for cell in cells(row).values()] for row in result.predictions]
    return comma_separated(list(cells(result.predictions[0])), rows)


def rounded(cell: object, digits: int = 8) -> object:
    return float(f"{cell:.{digits}g}") if isinstance(cell, float) else cell


def markdown(header: list[str], rows: list[list[str]]) -> str:
    first, *others = (f"| {' | '.join(map(as_markdown, cells))} |\n" for cells in (header, *rows))
    return first + "|---" * len(header) + "|\n" + "".join(others)


def as_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|])", r"\\\1", html.escape(text, quote=False))


def code_block(text: str) -> str:
    return textwrap.indent(text, "    ")


def comma_separated(header: list[str], rows: Sequence[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row]
        for row in (header, *rows)
    )
    return text.getvalue()
