"""The command that runs a demonstration."""

from collections.abc import Mapping, Sequence

from ffn_lab.api.declaring import Command
from ffn_lab.config.given import Changes, PathLike, Plugins
from ffn_lab.demos import options
from ffn_lab.plugins import loading
from ffn_lab.store import files
from ffn_lab.store.answers import Demonstration
from ffn_lab.store.folders import Folder
from ffn_lab.system.console import say


@Command(
    name="demo",
    arguments=["name"],
    examples="""
    demo forward --widths=2,4,1 --input=0.5,-1 --activation=sigmoid
    demo coordinates --plugin=examples/star_block.py --set model.block=star
    """,
    uses_network=False,
)
def demo(
    name: str,
    *,
    workdir: PathLike | None = None,
    seed: int | None = None,
    widths: str | Sequence[int] | None = None,
    weights: PathLike | Sequence[Mapping[str, object]] | None = None,
    input: str | Sequence[float] | None = None,
    activation: str | None = None,
    settings: Changes = None,
    plugins: Plugins = (),
) -> Demonstration:
    """Print the numbers of a small demonstration, and draw its figures."""
    given = {key: value for key, value in locals().items() if key not in ("name", "workdir")}
    name = name.lower()
    checked, folder = options.check(name, given), Folder.new(workdir, name)
    loading.load(checked.plugins)
    from ffn_lab.demos.catalogue import RUNS

    shown = RUNS[name](checked)
    paths = [folder.path / "figures" / f"{figure}.png" for figure in shown.figures]
    for path, png in zip(paths, shown.figures.values(), strict=True):
        files.write_bytes(path, png)
    say(f"\nFigures: {' '.join(map(str, paths))}")
    return Demonstration.model_validate(
        {"demo": name, "facts": shown.record, "figures": list(map(str, paths))}
    )
