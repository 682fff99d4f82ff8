"""The command line: absl flags in, text out. Each command is one module, loaded on demand."""

import contextlib
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence

from ffn_lab import __version__
from ffn_lab.errors import InputError, InterruptError, LabError, suggestion
from ffn_lab.system import startup

COMMANDS = {
    "train": "train one model (the default)",
    "describe": "shapes, parameters and FLOPs, layer by layer",
    "challenge": "your block against the standard ones, at several sizes",
    "compare": "plain against residual against mixer, or --models=a,b",
    "ablate": "a study from configs/studies/, or a YAML file",
    "scale": "a study at several sizes, with scaling curves",
    "report": "the report of a run or a study, again, from its files",
    "list": "the runs and studies under a folder, as a table",
    "inspect": "what each block of a run does",
    "edit": "prune, drop or swap feedforward layers, into a new run",
    "evaluate": "score a saved run",
    "predict": "a run's answers for new images, arrays, rows or prompts",
    "export": "a run as a SavedModel that needs no FFN Lab",
    "demo": "a small demonstration, with figures",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = sys.argv[1:] if argv is None else argv
    if argv is None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _terminate)
        startup.claim_process()
    if argv is None and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack a user's letters.
    try:
        return _run(arguments)
    except InterruptError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except LabError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # As in `predict ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _run(arguments: Sequence[str]) -> int:
    from ffn_lab.cli import flags
    from ffn_lab.records import files

    if [*arguments] == ["--version"]:
        print(f"FFN Lab {__version__}")
        return 0
    if [*arguments[:1]] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    named = bool(arguments) and not arguments[0].startswith("-")
    name, arguments = (arguments[0], arguments[1:]) if named else ("train", arguments)
    if name not in COMMANDS:
        raise InputError(f"There is no command {name}. {suggestion(name, COMMANDS)}")
    command = importlib.import_module(f"ffn_lab.cli.{name}")
    if {"--help", "-h", "--helpfull", "--helpshort"} & set(arguments):
        print(flags.help_text(name, command, {} if named else COMMANDS))
        return 0
    options = flags.parse(name, command, [*arguments])
    if options.verbose:
        os.environ["FFN_LAB_VERBOSE"] = "1"
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        result = command.run(options)
    if options.json:
        print(files.to_json(result))
    is_study = name in ("ablate", "compare", "scale", "challenge")
    return int(is_study and result["status"] == "incomplete")


def _terminate(number: int, _: object) -> None:
    raise InterruptError("Terminated.", number)
