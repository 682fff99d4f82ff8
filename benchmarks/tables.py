"""Loading a table, against another checkout of the lab; and refusing one that has too many rows.

mkdir ../before && git archive 4be3096 | tar -x -C ../before
python benchmarks/tables.py ../before [numbers] [mixed] [parquet] [refusal]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from growth import LOAD, ROOT

ROWS, ROUNDS = 300_000, 3


def numbers(rows: int) -> pa.Table:
    """Ten columns in which most values differ."""
    x = np.random.default_rng(0).normal(size=(10, rows)).round(6)
    return pa.table({f"x{i}": own for i, own in enumerate(x)} | {"kind": x[0] * x[1] > 0})


def mixed(rows: int) -> pa.Table:
    """Prices with a sign, dates, whole numbers, and categories with gaps."""
    random = np.random.default_rng(0)
    return pa.table(
        {
            "price": np.char.add("$", random.uniform(1, 9999, rows).round(2).astype(str)),
            "day": np.datetime64("2015-01-01") + random.integers(3000, size=rows),
            "count": random.integers(1000, size=rows),
            "town": random.choice(["Århus", "Bonn", "Le Mans", ""], rows),
            "shop": np.char.add("shop ", random.integers(30_000, size=rows).astype(str)),
            "kind": random.choice(["yes", "no"], rows),
        }
    )


def loading(case: str, folder: Path, peer: Path) -> str:
    """Each side's median of a few rounds, which they take in turn."""
    table = mixed(ROWS) if case == "mixed" else numbers(ROWS)
    path = folder / f"table.{'parquet' if case == 'parquet' else 'csv'}"
    (pyarrow.parquet.write_table if case == "parquet" else pyarrow.csv.write_csv)(table, path)
    command = [sys.executable, "-c", LOAD, str(path)]
    rounds = [
        [json.loads(subprocess.check_output(command, cwd=root)) for root in (ROOT, peer)]
        for _ in range(ROUNDS)
    ]
    (seconds, mb), (their_seconds, their_mb) = np.median(rounds, axis=0)
    return (
        f"{seconds:.2f} s against {their_seconds:.2f} s ({seconds / their_seconds:.2f}×); "
        f"{mb:,.0f} MB against {their_mb:,.0f} MB ({mb / their_mb:.2f}×)"
    )


def refusal(folder: Path, peer: Path) -> str:
    """The whole command on a table of 10,000,002 rows, and on a bad setting, which reads none."""
    (folder / "table.csv").write_bytes(b"a,b,y\n" + b'0.25,"Le Mans",p\n7,Bonn,q\n' * 5_000_001)
    table = [f"--dataset={folder}/table.csv", "--target=y", f"--workdir={folder}/run"]

    def seconds(root: Path, flags: list[str], cause: str) -> float:
        began, command = time.perf_counter(), [sys.executable, "run.py", *flags]
        said = subprocess.run(command, cwd=root, capture_output=True, text=True).stderr
        if cause not in said:
            sys.exit(f"{root} did not refuse {flags}: {said}")
        return time.perf_counter() - began

    start = seconds(ROOT, ["--set=model.width=0"], "is refused")
    ours, theirs = (seconds(root, table, "past the limits") for root in (ROOT, peer))
    return (
        f"{ours:.2f} s against {theirs:.1f} s ({ours / theirs:.3f}×); a bad setting, {start:.2f} s"
    )


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    peer = Path(sys.argv[1])
    for case in sys.argv[2:] or ("numbers", "mixed", "parquet", "refusal"):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            found = refusal(folder, peer) if case == "refusal" else loading(case, folder, peer)
        print(f"{case}: {found}", flush=True)


if __name__ == "__main__":
    main()
