"""What the command line prints at the end of a command that has not shown its result itself."""

import importlib.util
import os
import shlex
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from ffn_lab.api.catalogue import Catalogue
from ffn_lab.report import tables
from ffn_lab.store.answers import (
    Continued,
    Evaluation,
    Export,
    Listing,
    Predictions,
    TorchExport,
    TransformersExport,
)
from ffn_lab.store.inspection import Inspection
from ffn_lab.store.run import Scores, Summary
from ffn_lab.system import environment
from ffn_lab.system.console import show_table

Options = Mapping[str, object]
_SCORES = {"loss": ".4f", "accuracy": ".2%", "rmse": ".5g"}
_OF_BLOCKS = {"probe_accuracy": ".1%", "probe_r2": ".3f", "loss_without": ".3f"}
_OF_BLOCKS |= {"sparsity": ".0%", "effective_rank": ".1f", "dead_share": ".0%"}
_TEXTS = ("folder", "kind", "status", "arm", "model", "dataset", "metric")
_NUMBERS = {"seed": "d", "learning_rate": "g", "params": ",", "validation": ".4f", "test": ".4f"}


def _train(summary: Summary, options: Options) -> None:
    for advice in filter(None, (summary.diagnosis, summary.routing_diagnosis)):
        print(advice)
    if summary.validation:
        scores = tables.scores(summary.validation)
        print(f"Validation {scores}, at its best step, {summary.best_step:,}")
    if summary.test:  # A search's trial has none.
        print(f"Test {tables.scores(summary.test)} of {summary.dataset}")
    if environment.place_in_job()[0] != 0:
        return
    print(f"Folder: {summary.workdir}")
    if summary.params is not None:  # Trees have no curves.
        print(f"Curves: tensorboard --logdir {shlex.quote(summary.workdir)}")
        if options.get("profile"):
            print("Trace: in TensorBoard's Profile tab, choose the tool Trace Viewer.")
            if not importlib.util.find_spec("xprof"):
                print('That tab needs xprof: pip install ".[profile]"')


def _evaluate(result: Evaluation, _: Options) -> None:
    label = "Overall" if result.split == "all" else result.split.capitalize()
    print(f"{label} {tables.scores(result.scores)} of {result.dataset}")


def _inspect(inspection: Inspection, _: Options) -> None:
    result = inspection.as_json()
    keys = [key for key in _OF_BLOCKS if all(key in block for block in result["blocks"])]
    rows = [
        [str(block["block"]), block["kind"].replace("_", " ")]
        + [_cell(block[key], _OF_BLOCKS[key]) for key in keys]
        for block in result["blocks"]
    ]
    if rows:
        show_table(["block", "kind", *(key.replace("_", " ") for key in keys)], rows, range(2))
    unit = "tokens" if "choices" in result["probe_task"] else "examples"
    print(f"With every block: {tables.scores(Scores(**result)).replace('examples', unit)}")
    if "ranking" in result:
        print(f"Units: {result['ranking']['table']}")
    print(f"Page: {result['page']}")


def _predict(result: Predictions, options: Options) -> None:
    if options.get("output"):
        print(f"{len(result.predictions):,} prediction(s): {options['output']}")
    elif texts := [item for item in result.predictions if isinstance(item, Continued)]:
        print("\n\n".join(text.prompt + text.continuation for text in texts))
    else:
        print(tables.predictions(result).replace("\r\n", "\n"), end="")


def _edit(summary: Summary, _: Options) -> None:
    edit = summary.edit
    assert edit and summary.validation and summary.test
    print("\n".join(edit.steps()))
    rows = [["parameters", f"{edit.params_before:,}", f"{summary.params:,}"]]
    for split, *scores in (
        ("validation", edit.validation_before.as_json(), summary.validation.as_json()),
        ("test", edit.test_before.as_json(), summary.test.as_json()),
    ):
        rows += [
            [f"{split} {key}", *(_cell(side[key], form) for side in scores)]
            for key, form in _SCORES.items()
            if key in scores[1]
        ]
    show_table(["", "before", "after"], rows)
    print(f"Folder: {summary.workdir}")


def _export(result: Export | TransformersExport | TorchExport, _: Options) -> None:
    if isinstance(result, TorchExport):
        first = result.layers[0]
        given = [first.width, first.hidden, *(f"{k}={v!r}" for k, v in first.arguments.items())]
        path = os.path.join(result.output, first.state_dict)
        print(f"A state_dict for each layer: {result.output}; layers.json there has their sizes.")
        print(f"In Python: block = {first.module}({', '.join(map(str, given))})")
        print(f"           block.load_state_dict(torch.load({path!r}))")
        if others := first.other_tensors:
            print(f"The block also holds tensors that are not in its state_dict. See {others}.")
        return
    if isinstance(result, TransformersExport):
        print(f"{result.architecture}, with a context of {result.context:,}: {result.output}")
        print(f"In Python: model = AutoModelForCausalLM.from_pretrained({result.output!r})")
        return
    print(f"SavedModel: {result.output}; its inputs and classes are in interface.json there.")
    print(f"In Python: model = tf.saved_model.load({result.output!r}); model.predict(inputs)")
    if wide := [column.name for column in result.inputs if column.dtype == "float64"]:
        print(f"Give {', '.join(wide)} as float64, since float32 would round the values together.")


def _list(listing: Listing, options: Options) -> None:
    rows = [dict(entry) for entry in listing.runs if entry.kind != "trial"]
    rows = list(map(dict, listing.runs)) if len(rows) == 1 else rows
    if options.get("output"):
        print(f"{len(listing.runs):,} row(s): {options['output']}")
    elif not rows:
        print("There are no runs or studies here.")
    else:
        forms = dict.fromkeys(_TEXTS, "") | _NUMBERS
        keys = [key for key in forms if any(row[key] is not None for row in rows)]
        cells = [[_cell(row[key], forms[key], "") for key in keys] for row in rows]
        left = sum(key in _TEXTS for key in keys)
        show_table([key.replace("_", " ") for key in keys], cells, range(left))


def _blocks(catalogue: Catalogue, _: Options) -> None:
    for block in catalogue.blocks:
        for label, text in ((block.name, block.equation), ("", block.paper)):
            print(
                textwrap.fill(text, 100, initial_indent=label.ljust(16), subsequent_indent=" " * 16)
            )
        print()
    print("U, G and D are the up, gate and down projections, and ⊙ multiplies unit by unit.")
    print("Try one: python run.py --model=llama --set model.block=xielu")


def _cell(value: object, form: str, absent: str = "n/a") -> str:
    return absent if value is None else format(value, form)


PRINTERS: dict[str, Callable[[Any, Options], None]] = {
    "train": _train,
    "evaluate": _evaluate,
    "inspect": _inspect,
    "predict": _predict,
    "edit": _edit,
    "export": _export,
    "list": _list,
    "blocks": _blocks,
}
