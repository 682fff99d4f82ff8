"""Runs the files that `--plugin` and `challenge` name. Nothing else runs a user's code."""

import inspect
import sys
import traceback
import types
from collections.abc import Collection

from ffn_lab.backend import startup
from ffn_lab.config.given import PathLike, Plugins
from ffn_lab.errors import InputError, first_line
from ffn_lab.system import plugins
from ffn_lab.system.names import BUILT_IN, CATALOGUE, REGISTERED
from ffn_lab.system.plugins import LOADED, Loaded, Part

_MODULE = "ffn_lab_plugin_"


def load(paths: Plugins = (), earlier_rules: Collection[str] = ()) -> None:
    """Start TensorFlow, and run the files. `earlier_rules` are those of a stored run's model."""
    startup.load_tensorflow()
    # A file takes another block's place only in the calls that name the file.
    for name in REGISTERED["block"].keys() & {*CATALOGUE, *BUILT_IN["block"]}:
        if REGISTERED["block"][name].__module__.startswith(_MODULE):
            del REGISTERED["block"][name]
    taken = BUILT_IN["block"]
    if "own_moe" in earlier_rules:
        BUILT_IN["block"] = tuple(name for name in taken if name != "moe")
    try:
        for path in paths:
            _run(path)
    finally:
        BUILT_IN["block"] = taken
    for part in _parts().values() if "own_depth" in earlier_rules else ():
        _hide_own_depth(part)


def registered(paths: Plugins) -> list[Part]:
    """What these files added when they were loaded."""
    return [Part(*key, str(path)) for path in paths for key in LOADED[str(path)].parts]


def _run(path: PathLike) -> None:
    text, before = plugins.read(path), _parts()
    name = _MODULE + plugins.digest(text)[:12]
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(text, path, "exec"), module.__dict__)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise InputError(
                f"The plug-in {path} needs PyTorch, which is the extra ffn-lab[torch]. In the "
                'lab\'s folder, run: pip install ".[torch]"'
            ) from error
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise InputError(
            f"The plug-in {path}{''.join(lines[-1:])} failed with {type(error).__name__}: "
            f"{first_line(error)}."
        ) from error
    added = [key for key, part in _parts().items() if part is not before.get(key)]
    LOADED.pop(str(path), None)
    LOADED[str(path)] = Loaded(text, added)


def _hide_own_depth(part: object) -> None:
    """In such a run, a `depth` with a default and without `index` was the plug-in's own."""
    if isinstance(part, type):
        constructor = part.__init__  # type: ignore[misc]
        named = dict(inspect.signature(constructor).parameters)
        depth = named.pop("depth", None)
        if depth and depth.default is not depth.empty and "index" not in named:
            constructor.__signature__ = inspect.Signature([*named.values()])


def _parts() -> dict[tuple[str, str], object]:
    return {
        (kind, name): part for kind, parts in REGISTERED.items() for name, part in parts.items()
    }
