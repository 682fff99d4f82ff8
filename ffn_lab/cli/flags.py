"""A command's flags and its help, made from its signature."""

import textwrap
from typing import Any, NamedTuple

from absl import flags as absl

from ffn_lab.api.declaring import COMMANDS, Declared
from ffn_lab.api.options import Option
from ffn_lab.config import settings
from ffn_lab.errors import InputError, suggestion

_DEFINERS: dict[object, Any] = {
    bool: absl.DEFINE_boolean,
    int: absl.DEFINE_integer,
    int | None: absl.DEFINE_integer,
    float: absl.DEFINE_float,
    float | None: absl.DEFINE_float,
}


class Flag(NamedTuple):
    parameter: str
    option: Option
    annotation: object
    default: object = None


def flags_of(declared: Declared) -> dict[str, Flag]:
    flags = [
        Flag(name, declared.option(name), parameter.annotation, parameter.default)
        for name, parameter in declared.signature.parameters.items()
        if name not in declared.command.arguments
    ]
    flags += [Flag(name, declared.option(name), str) for name in declared.command.setting_flags]
    flags += [Flag(name, declared.option(name), bool) for name in ("json", "verbose")]
    return {flag.option.repeated_as or flag.parameter: flag for flag in flags}


def parse(declared: Declared, words: list[str]) -> dict[str, Any]:
    """The function's arguments, and `json` and `verbose`, as far as they are given."""
    name, flags, values = declared.command.name, flags_of(declared), absl.FlagValues()
    for key, flag in flags.items():
        define = _DEFINERS.get(flag.annotation, absl.DEFINE_string)
        define = absl.DEFINE_multi_string if flag.option.repeated_as else define
        define(key, None, flag.option.help, flag_values=values)
        if "_" in key:
            absl.DEFINE_alias(key.replace("_", "-"), key, flag_values=values)
    try:
        given = _positional(declared, values([name, *words])[1:])
    except absl.UnrecognizedFlagError as error:
        keys = [key for key in sorted(settings.KEYS) if error.flagname in (key, key.split(".")[-1])]
        hint = suggestion(f"--{error.flagname}", [f"--{key}" for key in flags])
        if keys and "set" in flags:
            hint = f"Write --set {keys[0]}=VALUE."
        raise InputError(f"{name} has no flag --{error.flagname}. {hint}") from None
    except absl.Error as error:
        raise InputError(f"{error}. See `{name} --help`.") from None
    present = {key: values[key].value for key in flags if values[key].value is not None}
    if present.keys() >= {"epochs", "steps"}:
        raise InputError("--epochs and --steps both set the length of training. Give one.")
    chosen = settings.assignments(present.pop("set", []))
    for key, value in present.items():
        setting = flags[key].option.setting if key in declared.command.setting_flags else None
        if value == "":
            raise InputError(f"--{key} is empty. Give it a value, or leave it out.")
        if setting in chosen:
            raise InputError(f"--{key} and --set {setting} are the same setting. Give one.")
        if setting:
            chosen[setting] = value
        else:
            given[flags[key].parameter] = value
    return given | {"settings": chosen} if chosen else given


def help_text(declared: Declared, *, with_commands: bool) -> str:
    command = declared.command
    usage = " ".join(["[COMMAND]" if with_commands else command.name, *_usage(declared), "[FLAGS]"])
    lines = [f"Usage: python run.py {usage}    (installed: ffn-lab {usage})", ""]
    if with_commands:
        lines.append("Commands, each with its own --help. The default is train.")
        lines += [f"  {name:<13}{COMMANDS[name].summary}" for name in sorted(COMMANDS)] + [""]
    lines += [declared.summary, ""]
    lines += [f"  python run.py {line.strip()}" for line in command.examples.strip().splitlines()]
    entries = {
        declared.option(name).value: declared.option(name).help for name in command.arguments
    }
    for key, flag in flags_of(declared).items():
        text = flag.option.help
        if flag.default:
            text += f" The default is {flag.default}."
        if flag.option.repeated_as:
            text += " You may repeat this flag."
        entries[f"--{key}" if flag.annotation is bool else f"--{key}={flag.option.value}"] = text
    lines.append("")
    for title, text in entries.items():
        lines += [f"  {title}", textwrap.indent(textwrap.fill(text, 74), " " * 6)]
    return "\n".join(lines)


def _usage(declared: Declared) -> list[str]:
    """Such as `RUN`, `[STUDY]` or `INPUT...`."""
    words = []
    for name in declared.command.arguments:
        parameter, word = declared.signature.parameters[name], declared.option(name).value
        words.append(word if parameter.default is parameter.empty else f"[{word}]")
    return words


def _positional(declared: Declared, words: list[str]) -> dict[str, Any]:
    name, usage, values = declared.command.name, _usage(declared), list[object](words)
    if usage and usage[-1].rstrip("]").endswith("...") and len(words) >= len(usage):
        values[len(usage) - 1 :] = [words[len(usage) - 1 :]]
    if not sum(not word.startswith("[") for word in usage) <= len(values) <= len(usage):
        wanted = " ".join(usage) or "flags only, after its name"
        raise InputError(
            f"{name} takes {wanted}, and got {' '.join(words) or 'none'}. See `{name} --help`."
        )
    return dict(zip(declared.command.arguments, values, strict=False))
