"""A program's kernels, loaded on the device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphkiln.ir.dims.sizes import Sizes
from graphkiln.ir.plan import Launch
from graphkiln.ir.plan.driver import NARROW_REACH, Driver, Image
from graphkiln.ir.plan.source import Source
from graphkiln.runtime.cuda.resources import Owned

Compile = Callable[[Sequence[Source]], Mapping[str, bytes]]  # Gives binaries by name.


class Kernels:
    """Most index in 32 bits. Their 64-bit twins are compiled only if a shape arrives that needs them."""

    def __init__(self, driver: Driver, binaries: Mapping[str, bytes], compile: Compile) -> None:
        self._driver, self._compile = driver, compile
        images = [Image.from_bytes(binary) for binary in binaries.values()]
        self._loaded = {(image.name, False): self._load(image) for image in images}
        self._twins = {image.name: image.wide for image in images if image.wide}

    def prepare(self, launches: Iterable[Launch], sizes: Sizes) -> None:
        """Makes sure that each launch has its function at these sizes."""
        keys = dict.fromkeys(_key(launch, sizes) for launch in launches)
        if missing := [self._twins[name] for name, wide in keys if (name, wide) not in self._loaded]:
            for name, binary in self._compile(missing).items():  # Another runner may be using one by now.
                self._loaded.setdefault((name, True), self._load(Image.from_bytes(binary)))

    def function(self, launch: Launch, sizes: Sizes) -> Any:
        return self._loaded[_key(launch, sizes)].handle

    def _load(self, image: Image) -> Owned:
        return Owned(self._driver, self._driver.load(image), self._driver.unload)


def _key(launch: Launch, sizes: Sizes) -> tuple[str, bool]:
    return launch.kernel, sizes(launch.tasks) > 0 and sizes(launch.reach) >= NARROW_REACH
