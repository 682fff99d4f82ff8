"""Where settings come from, in the one order that runs and studies share.

Later wins: the schema's defaults, the recipe for the kind of data, the model's preset, and then
what the user gave.
"""

from pathlib import Path

from ffn_lab.config.kinds import kind_of
from ffn_lab.config.schema import TREES, Config
from ffn_lab.config.settings import Settings, read, validate
from ffn_lab.errors import InputError, suggestion

_PACKAGE = Path(__file__).parent.parent
# A wheel holds configs/ inside the package, a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# The report shows each arm's last profile, and a study has too many trials to look at pictures of.
# Its trials score the whole validation split once, and not ten times.
_IN_A_STUDY: Settings = {"probes.count": 1, "probes.images": False, "train.evaluation": "sample"}


def resolve(given: Settings, *, in_study: bool = False) -> Config:
    """In a study a preset gives only its architecture, so that all arms share one recipe."""
    dataset = given.get("data.dataset")
    chosen = preset(given.get("model.name") or default_model(dataset), dataset)
    base = (
        _IN_A_STUDY | recipe(dataset) | _architecture(chosen)
        if in_study
        else recipe(dataset) | chosen
    )
    return validate(base | layered(given) | {"model.name": chosen["model.name"]})


def preset(name: object, dataset: object = None) -> Settings:
    """A model's settings, with what the folder for the kind of data changes in them."""
    presets = {path.stem: path for path in (CONFIGS / "models").glob("*.yaml")}
    known, kind = str(name).strip().lower(), kind_of(dataset)
    if known not in presets:
        raise InputError(f"There is no model named {name}. {suggestion(known, presets)}")
    chosen = read(presets[known]) | {"model.name": known}
    # A network's own recipe was tuned on images.
    if kind not in ("images", "colour") and chosen.get("model.block") != TREES:
        chosen = _architecture(chosen)
    if kind == "text" and chosen.get("model.stem") == "patches":
        chosen["model.stem"] = "tokens"
    changes = CONFIGS / "models" / kind / f"{known}.yaml"
    return chosen | (read(changes) if changes.exists() else {})


def default_model(dataset: object) -> str:
    defaults = {"text": "transformer", "table": "residual", "vectors": "residual"}
    return defaults.get(kind_of(dataset), "mixer")


def recipe(dataset: object) -> Settings:
    """The defaults that follow from the kind of data."""
    path = CONFIGS / "recipes" / f"{kind_of(dataset)}.yaml"
    return read(path) if path.exists() else {}


def layered(*layers: Settings) -> Settings:
    """Later layers win, and one that gives epochs undoes an earlier number of steps."""
    merged: Settings = {}
    for layer in layers:
        if "train.epochs" in layer:
            merged |= {"train.steps": None, "train.min_steps": 0}
        merged |= layer
    return merged


def _architecture(chosen: Settings) -> Settings:
    return {key: value for key, value in chosen.items() if key.startswith("model.")}
