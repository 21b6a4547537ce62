"""Builds the stand-in for the CUDA driver and NVML, and gives the variables that have a program load it."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent
BUILT = SOURCES.parents[1] / "target/stand-in"
HEADER = "cu13/include/cuda.h"
NEEDS = "the stand-in needs its sources, and the wheels of tests/requirements.txt"


def wheel_file(name: str) -> Path | None:
    """A file of one of NVIDIA's wheels, if that is installed."""
    return next((path for folder in sys.path if (path := Path(folder, "nvidia", name)).exists()), None)


def is_available() -> bool:
    """The bundle for a GPU machine has neither the sources nor the pinned wheels."""
    return any(SOURCES.glob("*.cpp")) and all(map(wheel_file, [HEADER, "cu13/lib", "cuda_nvrtc/lib"]))


def compile_library(source: Path, library: Path, *flags: str) -> None:
    """Other processes may want the same library, so it appears whole or not at all."""
    library.parent.mkdir(parents=True, exist_ok=True)
    partial = library.with_name(f"partial-{os.getpid()}")
    compiler = ["c++", "-std=c++20", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    subprocess.run([*compiler, *flags, source, "-o", partial], check=True)
    partial.replace(library)


def build(driver: str) -> Path:
    """The folder of the libraries of a driver that supports this CUDA release, such as "12.0"."""
    if not (cuda_h := wheel_file(HEADER)):
        sys.exit("the stand-in needs cuda.h; run `pip install nvidia-cuda-runtime`")
    major, minor = map(int, driver.split("."))
    text = b"".join(path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]))
    folder = BUILT / f"{driver}-{hashlib.sha256(text).hexdigest()[:12]}"
    for source in SOURCES.glob("*.cpp"):
        if not (library := folder / f"{source.stem}.so.1").exists():
            compile_library(source, library, f"-I{cuda_h.parent}", f"-DDRIVER={1000 * major + 10 * minor}")
    return folder


def environment(architectures: Sequence[int], driver: str) -> dict[str, str]:
    """The variables of a machine that has a GPU of each of these architectures."""
    folders = [str(build(driver)), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": ":".join(filter(None, folders)),
        "STAND_IN_GPUS": ",".join(map(str, architectures)),
    }
