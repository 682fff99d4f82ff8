"""Rows of text as Markdown, LaTeX and CSV, in which a user's text stays text."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@](?<!^-)|-(?![\d.]+\Z)")  # A class may be named -1.
_LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
}


def scores(values: Mapping[str, float]) -> str:
    """A split's scores in words."""
    if "perplexity" in values:
        return "loss {loss:.4f}, perplexity {perplexity:.2f}, on {examples:,} tokens".format(
            **values
        )
    forms = {"accuracy": "accuracy {:.2%}", "balanced_accuracy": "balanced accuracy {:.2%}"}
    forms |= {"rmse": "RMSE {:.5g}", "loss": "loss {:.4f}", "examples": "on {:,} examples"}
    return ", ".join(form.format(values[name]) for name, form in forms.items() if name in values)


def predictions(rows: Sequence[Mapping[str, Any]]) -> str:
    """As CSV, with a column for each class's probability."""
    header = [key for key in rows[0] if key != "probabilities"]
    cells = [
        [_rounded(c) for c in (*map(row.get, header), *row.get("probabilities", {}).values())]
        for row in rows
    ]
    return comma_separated(header + [f"p({c})" for c in rows[0].get("probabilities", ())], cells)


def _rounded(cell: object) -> object:
    return float(f"{cell:.8g}") if isinstance(cell, float) else cell


def markdown(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        escaped = (re.sub(r"([\\`*_\[\]|])", r"\\\1", html.escape(c, quote=False)) for c in cells)
        return f"| {' | '.join(escaped)} |\n"

    return line(header) + "|---" * len(header) + "|\n" + "".join(map(line, rows))


def code_block(text: str) -> str:
    return textwrap.indent(text, "    ")


def latex(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        # The empty group keeps a leading [ or * from being read as part of the \\ before it.
        escaped = " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in cells)
        return ("{}" if escaped.startswith(("[", "*")) else "") + escaped + r" \\"

    lines = [
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\hline",
        line(header),
        r"\hline",
    ]
    return "\n".join([*lines, *map(line, rows), r"\hline", r"\end{tabular}", ""])


def comma_separated(header: list[str], rows: Sequence[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row]
        for row in (header, *rows)
    )
    return text.getvalue()
