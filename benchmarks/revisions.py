"""Other commits of graphkiln, installed beside this one so that `same_source` can compare their kernels."""

import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.models import cached

ROOT = Path(__file__).parents[1]


def _git(*args: str) -> bytes:
    return subprocess.run(["git", *args], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def installed(revision: str) -> Path:
    """A folder for PYTHONPATH, with the package as it was at `revision`. Its command is bin/graphkiln in there."""

    def install(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as source, tarfile.open(fileobj=io.BytesIO(_git("archive", commit))) as tar:
            tar.extractall(source, filter="data")
            pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"
            subprocess.run([*pip, "--target", folder, source], check=True)

    commit = _git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
    return cached(f"graphkiln-{commit}", install)
