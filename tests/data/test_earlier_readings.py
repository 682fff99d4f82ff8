"""Settings that formats 1 to 3 stored give the inputs and splits that they gave then."""

import numpy as np
import pytest
from PIL import Image

from ffn_lab.config import precedence, settings
from ffn_lab.data import sources
from ffn_lab.records.folders import RunFolder, StudyFolder
from tests.support import STORED, write_table


def table(folder):
    """Each of its columns is read in another way today, and so is its last row."""
    rows = [["rating", "height", "weight", "time", "y"]]
    for n in range(40):
        rating = ["good", "average"][n % 2]
        rows.append([rating, f"5'{n % 12}", f"{n % 7} kg", 1_700_000_000 + n, f"₹{n % 3}"])
    rows[-1][1] = ""
    return {"data.dataset": str(write_table(folder / "a.csv", rows)), "data.target": "y"}


def arrays(folder):
    np.savez(folder / "a.npz", x=1e9 + np.arange(40), y=np.arange(40) % 2)
    return {"data.dataset": str(folder / "a.npz")}


def images(names):
    def write(folder):
        for number in range(40):
            (own := folder / names[number % 4]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((4, 4), 100 * number, np.uint16)).save(own / f"{number}.png")
        return {"data.dataset": str(folder)}

    return write


CASES = {
    "table": table,
    "arrays": arrays,
    "cases": images(["a", "A", "b", "B"]),
    "sets": images(["training_set/a", "training_set/b", "test_set/a", "test_set/b"]),
}
# Of all three splits, as commit 4be3096 read them.
DIGESTS = {
    "table": "626de64da3f2f0929ea2f885",
    "arrays": "1ddd98d7840e727d9c528966",
    "cases": "c62689b3e85a8500bdb69f2f",
    "sets": "174d7685cc457e93348b880f",
}


@pytest.mark.parametrize("name", CASES)
def test_stored_settings_give_the_data_that_their_release_read(tmp_path, name):
    given = CASES[name](tmp_path)
    stored = settings.replace(RunFolder(STORED / "run_format_2").config(), given)
    data = sources.load(stored.data)[0]
    assert data.digest == DIGESTS[name]
    assert sources.load(stored.data, known=data.spec)[0].digest == data.digest
    assert sources.load(precedence.resolve(given).data)[0].digest != data.digest


def test_only_settings_of_earlier_formats_are_read_in_the_earlier_way(tmp_path):
    for path in STORED.glob("*_format_[123]"):
        is_study = (path / "study.json").exists()
        config = StudyFolder(path).plan().arms[0].config if is_study else None
        assert path.is_file() or (config or RunFolder(path).config()).data.legacy
    (tmp_path / "config.yaml").write_text(settings.as_yaml(precedence.resolve({})))
    assert not RunFolder(tmp_path).config().data.legacy
