"""Tuning files. docs/instruments.md describes the format."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.log import log
from graphkiln.base.reading import decode_text
from graphkiln.engine.devices import Device
from graphkiln.ir.ops import ROUNDINGS
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.runtime.storage.cache import Cache

FORMAT, VERSION = "graphkiln tuning", 2  # A file is written as version 1 unless it has choices that change results.
_OF_A_MODEL: dict[str, tuple[object, ...]] = {"stored": (False, True), "arithmetic": ("float32", *ROUNDINGS)}
PathLike = str | os.PathLike[str]


def default_path() -> Path:
    return Cache().root / "tuning.json"


def hardware_of(device: Device) -> str:
    return f"sm_{device.gpu.arch} {device.gpu.precision}" if device.gpu else f"{device.cpu.cpu} {device.cpu.name}"


def load_tuning(path: PathLike | None, device: Device, model: str) -> Tuning:
    """From the named file, which must be sound, or else from the user's own, if there is one. `model` is a digest."""
    hardware = hardware_of(device)
    try:
        machines = read_file(Path(path) if path else default_path(), must_exist=bool(path))["hardware"]
    except GraphkilnError as error:
        if path:
            raise
        log.warning("%s; compiling without it", error)
        return Tuning()
    if path and hardware not in machines:
        log.warning(
            "%s was tuned on %s, not on this %s; compiling without it",
            path,
            " and ".join(machines) or "nothing",
            hardware,
        )
    section = machines.get(hardware, {})
    found = tuning_in(section, model)
    return found if path else replace(found, arithmetic={})


def tuning_in(section: dict[str, Any], model: str | None) -> Tuning:
    """A `.kiln` has one model, whatever its digest, and that is None."""
    plain, models = section.get("plain_attention", ()), section.get("models", {})
    own = models.get(model or next(iter(models), None), {})
    is_plain = model in plain if model else bool(plain)
    return Tuning(section.get("kernels", {}), is_plain, own.get("stored", {}), own.get("arithmetic", {}))


def section_with(section: dict[str, Any], model: str, tuning: Tuning) -> dict[str, Any]:
    """A section holds what was found on one kind of hardware."""
    plain = {*section.get("plain_attention", ())} - {model}
    if tuning.plain_attention:
        plain.add(model)
    own = {name: dict(found) for name in _OF_A_MODEL if (found := getattr(tuning, name))}
    models = {digest: each for digest, each in {**section.get("models", {}), model: own}.items() if each}
    section = section | {"kernels": {**section.get("kernels", {}), **tuning.kernels}, "plain_attention": sorted(plain)}
    return section | {"models": models} if models or "models" in section else section


def updated(path: Path, device: Device, model: str, tuning: Tuning) -> bytes:
    """The file's content with these results, and all that it held for other kernels, models and machines."""
    content, hardware = read_file(path, must_exist=False), hardware_of(device)
    content["hardware"][hardware] = section_with(content["hardware"].get(hardware, {}), model, tuning)
    content["version"] = 2 if tuning.arithmetic else content["version"]
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()


def read_file(path: Path, must_exist: bool) -> dict[str, Any]:
    try:
        content = json.loads(decode_text(path.read_bytes()), parse_float=_number)
    except OSError as error:
        if must_exist or not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise GraphkilnError(f"cannot read the tuning file {path}: {error.strerror}") from None
        return {"format": FORMAT, "version": 1, "hardware": {}}
    except (ValueError, RecursionError, GraphkilnError) as error:
        raise GraphkilnError(
            f"the tuning file {path} is damaged ({error}); restore it, or delete it and tune again"
        ) from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise GraphkilnError(f"{path} is not a graphkiln tuning file; make one with `graphkiln tune`")
    if (version := content.get("version")) not in range(1, VERSION + 1):
        advice = "upgrade graphkiln" if isinstance(version, int) and version > VERSION else 'mend its "version"'
        raise GraphkilnError(f"the tuning file {path} has format {version!r:.40}, not 1 or {VERSION}; {advice}")
    if complaint := complaint_about(content.get("hardware")):
        raise GraphkilnError(f"the tuning file {path} is damaged ({complaint}); mend it, or delete it and tune again")
    return content


def _number(text: str) -> float:
    """Some JSON tools write 6 as 6.0."""
    return int(number) if (number := float(text)).is_integer() else number


def complaint_about(machines: Any) -> str | None:
    if not isinstance(machines, dict) or not all(isinstance(section, dict) for section in machines.values()):
        return '"hardware" must hold an object for each machine'
    for section in machines.values():
        kernels, models = section.get("kernels", {}), section.get("plain_attention", [])
        if not isinstance(kernels, dict) or not isinstance(models, list) or not all(isinstance(m, str) for m in models):
            return '"kernels" must be an object, and "plain_attention" a list of strings'
        for key, choices in kernels.items():
            if not isinstance(choices, dict) or not all(type(value) is int for value in choices.values()):
                return f"the choices for {key!r} must be whole numbers, by name"
        if not isinstance(models := section.get("models", {}), dict) or not all(map(_is_sound, models.values())):
            return f'each of "models" must map layers to these: {_OF_A_MODEL}'
    return None


def _is_sound(model: Any) -> bool:
    return isinstance(model, dict) and all(
        isinstance(found := model.get(name, {}), dict) and all(value in allowed for value in found.values())
        for name, allowed in _OF_A_MODEL.items()
    )
