"""What a comparison needs on this machine, kept in a cache folder."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).parent


def python_for(product: str, cache: Path) -> Path:
    """A Python with the pinned peers, or with this checkout, installed and byte-compiled as a user has them.

    The two are kept apart: LangGraph starts more slowly where it can import rich, which Onceward brings.
    """
    ours = product == "onceward"
    folder = cache / f"{'onceward' if ours else 'peers'}-{sys.implementation.cache_tag}"
    python = folder / "bin" / "python"
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    # pip builds and installs a local folder afresh every time, even with an unchanged version.
    wanted = [HERE.parents[1]] if ours else ["-r", HERE / "requirements.txt"]
    done = subprocess.run(
        [python, "-m", "pip", "install", "--compile", *wanted], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"could not install into {folder}:\n{done.stderr}")
    return python


def sync_shim(folder: Path) -> Path | None:
    """syncs.c as a library to preload, or None without Linux and a C compiler."""
    if sys.platform != "linux" or not shutil.which("cc"):
        return None
    library = folder / "syncs.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, HERE / "syncs.c", "-ldl"], check=True)
    return library
