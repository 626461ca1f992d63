"""The options of a compile as they were asked for, before a `.kiln` or the defaults fill in the rest."""

from dataclasses import asdict, dataclass

from graphkiln.devices import Device, open_device
from graphkiln.ir.target import Target


@dataclass(frozen=True)
class Options:
    """None leaves one open. `.kiln` files hold these by name, so a name never changes."""

    device: str | None = None
    precision: str | None = None
    cpu_fallback: bool | None = None
    winograd: bool | None = None
    quantize: str | None = None

    @staticmethod
    def of(device: Device) -> "Options":
        """Which GPU is left out: that is a fact about one machine."""
        gpu = device.gpu
        name = "cpu" if gpu is None else "cuda-sim" if gpu.simulated else "cuda"
        return Options(name, gpu.precision if gpu else None, device.cpu_fallback, device.winograd, device.quantize)

    def over(self, others: "Options") -> "Options":
        return Options(**asdict(others) | {name: value for name, value in vars(self).items() if value is not None})

    def open(self, arch: str | None = None, cpu: Target | None = None) -> Device:
        given = {name: value for name, value in vars(self.over(Options("cpu"))).items() if value is not None}
        return open_device(given.pop("device"), arch=arch, cpu=cpu, **given)
