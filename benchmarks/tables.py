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
    """Each side's best of a few rounds, which they take in turn."""
    table = mixed(ROWS) if case == "mixed" else numbers(ROWS)
    path = folder / f"table.{'parquet' if case == 'parquet' else 'csv'}"
    (pyarrow.parquet.write_table if case == "parquet" else pyarrow.csv.write_csv)(table, path)
    command = [sys.executable, "-c", LOAD, str(path)]
    rounds = [
        [json.loads(subprocess.check_output(command, cwd=root)) for root in (ROOT, peer)]
        for _ in range(ROUNDS)
    ]
    (seconds, mb), (their_seconds, their_mb) = np.min(rounds, axis=0)
    return (
        f"{seconds:.2f} s against {their_seconds:.2f} s ({seconds / their_seconds:.2f}×); "
        f"{mb:,.0f} MB against {their_mb:,.0f} MB ({mb / their_mb:.2f}×)"
    )


def refusal(folder: Path, peer: Path) -> str:
    """The whole command, on a table of 10,000,002 rows."""
    (folder / "table.csv").write_bytes(b"a,b,y\n" + b'0.25,"Le Mans",p\n7,Bonn,q\n' * 5_000_001)
    flags = [f"--dataset={folder}/table.csv", "--target=y", f"--workdir={folder}/run"]
    seconds = []
    for root in (ROOT, peer):
        began = time.perf_counter()
        done = subprocess.run([sys.executable, "run.py", *flags], cwd=root, capture_output=True)
        seconds.append(time.perf_counter() - began)
        if b"past the limits" not in done.stderr:
            sys.exit(f"{root} did not refuse the table: {done.stderr.decode()}")
    return f"{seconds[0]:.2f} s against {seconds[1]:.1f} s ({seconds[0] / seconds[1]:.3f}×)"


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
