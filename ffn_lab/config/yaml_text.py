"""YAML as people type it: `1e-3` is a number, keys stay text, and every key knows its line."""

import re
from pathlib import Path
from typing import Any

import yaml

from ffn_lab.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 50_000

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"[-+]?\d{1,30}(_\d{3})*")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Mapping(dict[str, object]):
    """A YAML mapping, with the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


def read_mapping(path: Path) -> Mapping:
    value = read(path)
    if not isinstance(value, Mapping):
        raise InputError(f"{path} must hold `key: value` lines, such as `model.width: 64`.")
    return value


def read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for settings.")
    return parse(text, str(path))


def parse(text: str | bytes, source: str) -> Any:
    """The value of a YAML text; `source` names it in errors."""
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{source}{line} is not valid YAML: {cause}.") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{source} is not text ({error.reason}). Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{source} is nested more than {MAX_DEPTH} deep.") from None
    return None if root is None else _Reader(source).value(root, 0)


def dump(value: Any) -> str:
    """YAML that `parse` reads back as `value`."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) else text


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if _scalar(text) == text else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Mapping, _Dumper.represent_dict)


class _Reader:
    """Turns nodes into values. It counts them, since a few aliases can stand for billions."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.count = 0

    def value(self, node: yaml.Node, depth: int) -> Any:
        self.count += 1
        if depth > MAX_DEPTH:
            raise self.refuse(node, f"nested more than {MAX_DEPTH} deep")
        if self.count > MAX_VALUES:
            raise self.refuse(node, f"more than {MAX_VALUES:,} values")
        if not node.tag.endswith((":str", ":seq", ":map")):
            raise self.refuse(node, f"the tag {node.tag} is not supported; remove it")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        return self.mapping(node, depth)

    def mapping(self, node: yaml.Node, depth: int) -> Mapping:
        result, written = Mapping(), set()
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.refuse(key, "a key must be a name")
            if key.value in written:
                raise self.refuse(key, f"{key.value} is given twice; keep one")
            written.add(key.value)
            value = self.value(item, depth + 1)
            if key.value == "<<" and isinstance(value, Mapping):
                for name in value:
                    result.setdefault(name, value[name])
                    result.lines.setdefault(name, value.lines[name])
            else:
                result[key.value] = value
                result.lines[key.value] = key.start_mark.line + 1
        return result

    def refuse(self, node: yaml.Node, cause: str) -> InputError:
        return InputError(f"{self.source}, line {node.start_mark.line + 1}: {cause}.")
