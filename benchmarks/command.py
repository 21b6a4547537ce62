"""Calls of the truexec command, in a scratch folder and from an empty cache, and the rows that they give."""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]


@dataclass
class Command:
    binary: str
    device: str
    folder: Path

    def seconds(self, *words: object) -> float:
        """Runs the command, and returns how long that took."""
        # NVRTC has a cache of its own, which would make a cold build look quicker.
        caches = {"TRUEXEC_CACHE": str(self.folder / "cache"), "CUDA_CACHE_PATH": str(self.folder / "nvrtc")}
        line, started = [self.binary, *map(str, words), "--device", self.device], time.perf_counter()
        done = subprocess.run(line, capture_output=True, text=True, timeout=240, env=os.environ | caches)
        if done.returncode:
            raise RuntimeError(f"{words[0]} exited {done.returncode}: {done.stderr.strip()[-600:]}")
        return time.perf_counter() - started

    def report(self, *words: object) -> dict[str, Any]:
        file = self.folder / "report.json"
        self.seconds(*words, "--json", file)
        return dict(json.loads(file.read_text()))

    def save(self, inputs: dict[str, Any]) -> Path:
        np.savez(self.folder / "inputs.npz", **inputs)
        return self.folder / "inputs.npz"

    def run(self, model: Path, inputs: dict[str, Any]) -> dict[str, np.ndarray]:
        self.seconds("run", model, "--inputs", self.save(inputs), "--outputs", self.folder / "outputs.npz")
        return dict(np.load(self.folder / "outputs.npz"))

    def compute_ms(
        self, model: Path, inputs: dict[str, Any], *options: object, seconds: float = 0.5
    ) -> float:
        words = ("bench", model, "--inputs", self.save(inputs), "--no-transfers", "--duration", seconds)
        return float(self.report(*words, *options)["compute_ms"]["median"])


def parser(description: str, names: Iterable[str], results: Path) -> argparse.ArgumentParser:
    """The arguments that every table takes. It makes the scratch folder, where `results` go by default."""
    results.parent.mkdir(exist_ok=True)
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("truexec")
    parser.add_argument("names", nargs="*", default=list(names))
    parser.add_argument("--json", type=Path, default=results)
    return parser


def attempt(binary: str, device: str, measure: Callable[[Command], Row]) -> Row:
    """What `measure` gives in a fresh folder, or else why it failed."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return measure(Command(binary, device, Path(folder)))
        except Exception as failure:  # the other rows are still worth measuring
            return {"right": False, "failure": str(failure)}


def show(name: str, row: Row) -> None:
    cells = (f"{key}={value:{'.4g' if isinstance(value, float) else ''}}" for key, value in row.items())
    print(f"{name:28}", *cells, flush=True)


def summarize(rows: Iterable[Row]) -> bool:
    """Prints the geometric mean and the worst of the right rows, and returns whether all are right."""
    rows = list(rows)
    right = [row for row in rows if row["right"]]
    summary = f"{len(right)} of {len(rows)} right"
    if right and all("speedup" in row for row in right):
        speedups = [row["speedup"] for row in right]
        summary += f", {statistics.geometric_mean(speedups):.2f}x the peer, worst {min(speedups):.2f}x"
    print(summary)
    return len(right) == len(rows)


def table(
    arguments: argparse.Namespace, card: str, measure: Callable[..., Row], device: str = "cuda"
) -> bool:
    """Measures each named row, saving the table as it grows, and returns whether all are right."""
    rows = {}
    for name in arguments.names:
        rows[name] = attempt(arguments.truexec, device, functools.partial(measure, name=name))
        show(name, rows[name])
        arguments.json.write_text(json.dumps({"device": card, "results": rows}, indent=1))
    return summarize(rows.values())
