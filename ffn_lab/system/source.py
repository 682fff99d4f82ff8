"""Hashes of Python source that no comment, docstring or change of layout moves."""

import ast
import contextlib
import functools
import hashlib
import importlib.metadata
import sys
from pathlib import Path

from ffn_lab.system import environment

PACKAGE = Path(__file__).parents[1]
# These ask for trials or show them, and a trial's settings say all that was asked.
_AROUND_TRIALS = ("cli/", "api/", "studies/", "demos/", "use/", "report/", "system/console.py")
# These read files, and what they give is hashed with the data.
_READERS = (
    *("data/tables/", "data/tfds/", "data/text/", "data/images/", "data/arrays.py"),
    *("data/sources.py", "data/json_lines.py", "data/spellings.py", "data/serials.py"),
)
_AFTER_READING = ("data/images/augment.py", "data/text/windows.py")
_LIBRARIES = ("tensorflow", "keras", "numpy", "scipy", "scikit-learn", "pillow")


@functools.lru_cache(maxsize=1024)
def of_text(source: bytes) -> str:
    return hashed(_bare(ast.parse(source)))


@functools.cache
def of_training() -> str:
    """Of all that can change a trial's result. A process goes on with the code that it has loaded.

    Any file counts that is not listed above, a new one too.
    """
    tensorflow = getattr(sys.modules.get("tensorflow"), "__version__", None)
    return hashed(of_package(_AROUND_TRIALS + _READERS), library_versions(), tensorflow)


def of_package(left_out: tuple[str, ...] = ()) -> str:
    names = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("[!.]*.py"))
    kept = (name for name in names if name in _AFTER_READING or not name.startswith(left_out))
    texts = {name: (PACKAGE / name).read_bytes() for name in kept}
    # Parsing would delay each worker by a second. An empty file's name cannot be half written.
    cached = environment.cache_folder() / "source" / hashed(sys.version, texts)
    with contextlib.suppress(OSError, StopIteration):
        return next(cached.glob("[!.]*")).name
    digest = hashed({name: of_text(text) for name, text in texts.items()})
    with contextlib.suppress(OSError):
        cached.mkdir(parents=True, exist_ok=True)
        (cached / digest).touch()
    return digest


def library_versions() -> dict[str, str]:
    found = {}
    for name in _LIBRARIES:
        with contextlib.suppress(ImportError):  # It goes by another name, as tensorflow-cpu does.
            found[name] = importlib.metadata.version(name)
    return found


def hashed(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _bare(node: object) -> object:
    """A syntax tree as lists, without its docstrings."""
    if isinstance(node, ast.AST):
        return type(node).__name__, [_bare(getattr(node, name, None)) for name in node._fields]
    if isinstance(node, list):
        return [_bare(item) for item in node if not _is_docstring(item)]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
