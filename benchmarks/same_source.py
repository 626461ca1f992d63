"""Shows that a refactoring changed no kernel: `python -m benchmarks.same_source [REVISION]`.

It prints how each model's generated source differs between that commit and the working tree, on both back ends.
"""

import argparse
import difflib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.models import model_path
from benchmarks.revisions import ROOT, installed

MODELS = ("minilm", "resnet50", "whisper", "piper", "mobilenet", "ocr_cls")
SAVED = ("v1.gkir", "v1.ops.gkir", "v1.language.kiln")  # Every op, state, loops and block formats.


def source_of(model: Path, device: str, package: Path | None) -> list[str]:
    """Through the command line, which is the same in every release."""
    script = (package / "bin" if package else Path(sys.executable).parent) / "graphkiln"
    command = sys.executable, script, "dump", model, "--stage", "source", "--device", device
    environment = os.environ | ({"PYTHONPATH": str(package)} if package else {})
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.same_source")
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("--models", nargs="+", type=Path, help="files to use in place of the usual set")
    args = parser.parse_args()
    models = args.models or [*map(model_path, MODELS), *(ROOT / "tests/fixtures" / name for name in SAVED)]
    packages, changed = (installed(args.revision), None), 0
    with ThreadPoolExecutor() as pool:
        for model, device in product(models, ("cpu", "cuda")):
            before, after = pool.map(source_of, [model] * 2, [device] * 2, packages)
            print(f"{model.name} on {device}: {'the same' if before == after else 'changed'}, {len(after)} lines")
            for line in difflib.unified_diff(before, after, args.revision, "working tree", lineterm=""):
                print(line)
            changed += before != after
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
