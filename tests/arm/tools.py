"""Unpacks an emulator and an aarch64 Python into the virtual environment: `python -m tests.arm.tools`.

They come from the system's own apt sources. Nothing is installed in the system, so this needs no root.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

ON_ARM = platform.machine() in ("aarch64", "arm64")
# By LLVM's name: qemu's model, and the features that LLVM would read in /proc/cpuinfo, which qemu may not emulate.
CORES = {
    "neoverse-n1": ("neoverse-n1", ["+lse"]),
    "neoverse-v2": ("max,sve128=on,pauth-impdef=on", ["+lse", "+sve", "+sve2"]),
    "cortex-a72": ("cortex-a72", []),
}

_HOME = Path(sys.prefix) / "arm"
_SYSROOT = _HOME / "sysroot"
_PACKAGES = {"qemu-aarch64": "qemu-user", "llvm-mca-19": "llvm-19"}
_GUEST_PACKAGES = "python3-minimal", "libpython3-stdlib", "libstdc++6"
_LIBRARIES = "numpy", "ml_dtypes", "llvmlite", "xxhash"  # All that the runtime imports.
_PLATFORMS = "manylinux2014_aarch64", "manylinux_2_28_aarch64"


class UnavailableError(Exception):
    """A tool cannot be had on this machine."""


def command(program):
    """The words that start a program, which is unpacked first if the system lacks it."""
    if found := shutil.which(program):
        return [found]
    if not (folder := _HOME / _PACKAGES[program]).exists():
        _unpack(folder, [folder.name])
    libraries = os.pathsep.join(map(str, folder.glob("**/lib/*-linux-gnu")))
    return ["env", f"LD_LIBRARY_PATH={libraries}", str(folder / "usr/bin" / program)]


def emulated_python(model):
    """The words that start the aarch64 Python on one of qemu's CPUs."""
    return [*command("qemu-aarch64"), "-cpu", model, "-L", str(_SYSROOT), str(_python())]


def wheels():
    """The folder of that Python's libraries, which have the same versions as ours."""
    pins = [f"{name}=={version(name)}" for name in _LIBRARIES]
    if not (folder := _HOME / "-".join(pins).replace("==", "")).exists():
        release = _python().resolve().name.removeprefix("python")
        foreign = f"--python-version={release}", "--only-binary=:all:", *(f"--platform={each}" for each in _PLATFORMS)
        with tempfile.TemporaryDirectory(dir=_HOME) as work:
            options = "--no-deps", "--no-compile", f"--target={work}/root"
            _run(sys.executable, "-m", "pip", "install", *options, *foreign, *pins)
            Path(work, "root").rename(folder)
    return folder


def _python():
    if not _SYSROOT.exists():
        foreign = "APT::Architecture=arm64", "APT::Architectures=arm64", "Dir::State::status=/dev/null"
        _unpack(_SYSROOT, _GUEST_PACKAGES, *foreign)
    if not (_SYSROOT / "lib").exists():  # Later releases of Debian have only /usr/lib.
        (_SYSROOT / "lib").symlink_to("usr/lib")
    return _SYSROOT / "usr/bin/python3"


def _unpack(folder, packages, *settings):
    """Debian packages, with those of their dependencies that apt finds missing."""
    _HOME.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_HOME) as name:
        work = Path(name)
        for part in ("lists", "archives"):
            (work / part / "partial").mkdir(parents=True)
        private = f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}", "Debug::NoLocking=true"
        apt = "apt-get", "-qq", *(f"--option={setting}" for setting in (*private, *settings))
        _run(*apt, "update")
        _run(*apt, "install", "--download-only", "--no-install-recommends", *packages)
        for archive in work.glob("archives/*.deb"):
            _run("dpkg-deb", "--extract", archive, work / "root")
        (work / "root").rename(folder)


def _run(program, *args):
    if not shutil.which(program):
        raise UnavailableError(f"there is no {program}")
    if (done := subprocess.run([program, *args], capture_output=True, text=True)).returncode:
        raise UnavailableError(f"{Path(program).name} failed:\n{done.stderr.strip()}")


if __name__ == "__main__" and not ON_ARM:
    try:
        _run(*emulated_python("max"), "-I", "-S", "-c", "")
        wheels()
    except (UnavailableError, OSError) as error:
        sys.exit(f"The Arm tests cannot run on this machine, because their emulator cannot be set up: {error}")
