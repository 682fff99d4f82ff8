"""`demo`: checks the options, then loads TensorFlow and runs one demonstration."""

from ffn_lab.config.given import PathLike
from ffn_lab.demos import options
from ffn_lab.records import files
from ffn_lab.records.answers import Demonstration
from ffn_lab.records.folders import Folder
from ffn_lab.system import startup
from ffn_lab.system.console import say


def run(name: str, workdir: PathLike | None, **given: object) -> Demonstration:
    name = name.lower()
    checked, folder = options.check(name, given), Folder.new(workdir, name)
    startup.load_tensorflow(checked.plugins)
    from ffn_lab.demos.catalogue import RUNS

    shown = RUNS[name](checked)
    paths = [folder.path / "figures" / f"{figure}.png" for figure in shown.figures]
    for path, png in zip(paths, shown.figures.values(), strict=True):
        files.write_bytes(path, png)
    say(f"\nFigures: {' '.join(map(str, paths))}")
    return Demonstration.model_validate(
        {"demo": name, "facts": shown.record, "figures": list(map(str, paths))}
    )
