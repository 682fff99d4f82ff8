"""The first look at a node, in seconds: its version of the lab, and its copies of large files.

This module travels as code, and may import only Python's own. The node may have any lab, or none.
"""

import contextlib
import hashlib
import importlib
import importlib.metadata
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

_LIBRARIES = ("tensorflow", "keras", "numpy", "scikit-learn")
# Loading the data checks more of it, before any trial. That can take minutes.
_FILES_LISTED, _FILES_READ, _BYTES_READ, _BLOCKS_A_FILE = 100_000, 2000, 2**28, 16


def problem(expected: Mapping[str, str], fingerprints: Mapping[str, str]) -> str | None:
    """What keeps this node from a study, and the remedy."""
    found = versions()
    if "FFN Lab" not in found:
        return (
            "FFN Lab is not installed in the Python that runs Ray. Install it there from the same "
            'source as here, with: pip install ".[ray]"'
        )
    for name, version in expected.items():
        if found.get(name, version) != version:
            return (
                f"{name} has the version {found[name]}, and the study has {version}. Install the "
                "same version on every node."
            )
    for path, wanted in fingerprints.items():
        remedy = "It is too large to travel with the study, so copy it to that path on every node."
        try:
            if not os.path.exists(path):
                return f"{path} is missing. {remedy}"
            if fingerprint(Path(path)) != wanted:
                return f"{path} differs from the study's. {remedy}"
        except OSError as error:
            return f"{error.filename} cannot be read: {error.strerror}. {remedy}"
    return None


def versions() -> dict[str, str]:
    """The lab's includes a hash of its code, since two checkouts can have one number."""
    try:
        lab = importlib.import_module("ffn_lab")
    except ImportError:
        return {}
    code = hashlib.sha256()
    for path in sorted(Path(lab.__path__[0]).rglob("*.py")):
        code.update(path.read_bytes())
    found = {"FFN Lab": f"{getattr(lab, '__version__', '?')} (code {code.hexdigest()[:8]})"}
    for name in _LIBRARIES:
        with contextlib.suppress(ImportError):  # It goes by another name, as tensorflow-cpu does.
            found[name] = importlib.metadata.version(name)
    return found


def files(path: Path) -> Iterator[Path]:
    """A file, or all but the hidden ones under a folder, in a fixed order."""
    if not path.is_dir():
        yield path
    for parent, folders, names in os.walk(path, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, found)


def fingerprint(path: Path) -> str:
    """Of the files' names and sizes, and of their bytes: all of a few, or a sample of many."""
    sizes = {file: file.stat().st_size for file in itertools.islice(files(path), _FILES_LISTED)}
    digest = hashlib.sha256(
        ascii([(str(f.relative_to(path)), n) for f, n in sizes.items()]).encode()
    )
    read = [*sizes][:: 1 + len(sizes) // _FILES_READ]
    share = min(1.0, _BYTES_READ / max(1, sum(sizes[file] for file in read)))
    for file in read:
        stride = 1 + sizes[file] // _BLOCKS_A_FILE
        with file.open("rb") as opened:
            for start in range(0, sizes[file], stride):
                opened.seek(start)
                digest.update(opened.read(int(stride * share)))
    return digest.hexdigest()
