"""Where settings come from, in the one order that runs and studies share.

Later wins: the schema's defaults, the recipe for the kind of data, the model's preset, and then
what the user gave.
"""

from pathlib import Path

from ffn_lab.config.kinds import TASKS, kind_of
from ffn_lab.config.model import SEES_LATER_TOKENS, TREES
from ffn_lab.config.schema import Config
from ffn_lab.config.settings import Settings, read, validate
from ffn_lab.errors import InputError, suggestion

_PACKAGE = Path(__file__).parent.parent
# A wheel holds configs/ inside the package, a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# The report shows each arm's last profile, and a study has too many trials to look at pictures of.
# Its trials score the whole validation split once, and not ten times.
_IN_A_STUDY: Settings = {"probes.count": 1, "probes.images": False, "train.evaluation": "sample"}


def resolve(given: Settings, *, in_study: bool = False) -> Config:
    """In a study a preset gives only its backbone, so that all arms share one recipe."""
    return with_preset(given, in_study=in_study)[0]


def with_preset(given: Settings, *, in_study: bool = False) -> tuple[Config, Settings]:
    kind = kind_given(given)
    chosen = preset(given.get("model.name") or default_model(kind), kind)
    base = _IN_A_STUDY | recipe(kind) | _backbone(chosen) if in_study else recipe(kind) | chosen
    config = validate(base | layered(given) | {"model.name": chosen["model.name"]})
    if kind == "text" and not config.model.window:  # Only now is a folder known to hold texts.
        raise InputError(SEES_LATER_TOKENS.format(f"model.stem={config.model.stem}"))
    return config, chosen


def kind_given(given: Settings) -> str:
    """The kind of data. It is a text, whatever its name, if the user's model reads nothing else."""
    name = given.get("model.name")
    stem = given.get("model.stem") or (name and _preset_file(name).get("model.stem"))
    is_text = str(stem).lower() == "tokens" or given.get("data.text_field")
    has_target = given.get("data.target") is not None
    return "text" if is_text else kind_of(given.get("data.dataset"), has_target)


def preset(name: object, kind: str = "images") -> Settings:
    """A model's settings, with what the folder for the kind of data changes in them."""
    chosen = _preset_file(name)
    # A network's own recipe was tuned on images.
    if kind not in ("images", "colour") and chosen.get("model.block") != TREES:
        chosen = _backbone(chosen)
    if kind == "text" and chosen.get("model.stem") == "patches":
        chosen["model.stem"] = "tokens"
    changes = CONFIGS / "models" / kind / f"{chosen['model.name']}.yaml"
    return chosen | (read(changes) if changes.exists() else {})


def default_model(kind: str) -> str:
    if kind in TASKS:
        return "bare"
    return {"text": "transformer", "table": "residual", "vectors": "residual"}.get(kind, "mixer")


def recipe(kind: str) -> Settings:
    """The defaults that follow from the kind of data."""
    path = CONFIGS / "recipes" / f"{kind}.yaml"
    return read(path) if path.exists() else {}


def _preset_file(name: object) -> Settings:
    presets = {path.stem: path for path in (CONFIGS / "models").glob("*.yaml")}
    if (known := str(name).strip().lower()) not in presets:
        raise InputError(f"There is no model named {name}. {suggestion(known, presets)}")
    return read(presets[known]) | {"model.name": known}


def layered(*layers: Settings) -> Settings:
    """Later layers win, and one that gives epochs undoes an earlier number of steps."""
    merged: Settings = {}
    for layer in layers:
        if "train.epochs" in layer:
            merged |= {"train.steps": None, "train.min_steps": 0}
        merged |= layer
    return merged


def _backbone(chosen: Settings) -> Settings:
    """The architecture and, for a language model, the training that its own file asks for.

    `modern` is not itself without that: its embedding starts 50 times as large as `llama`'s.
    """
    own = _preset_file(chosen["model.name"])
    kept = own if own.get("model.stem") == "tokens" else {}
    return kept | {key: value for key, value in chosen.items() if key.startswith("model.")}
