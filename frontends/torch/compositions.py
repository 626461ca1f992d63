"""Ops that PyTorch has no decomposition for, written over those that we convert."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

aten = torch.ops.aten

# Stirling's series for the logarithm of the gamma function, and that for its derivative, in powers of 1 / x**2.
_STIRLING = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188
_DIGAMMA = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132
_SHIFT = 10  # From here on, they are exact to float64.


def compositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {
        aten.logcumsumexp.default: _logcumsumexp,
        aten.mode.default: _mode,
        aten.lgamma.default: _lgamma,
        aten.digamma.default: _digamma,
    }
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, variant = name.removeprefix("aten::").partition(".")
        if packet.startswith("_foreach_") and not packet.endswith("_") and not variant.endswith("out"):
            table[getattr(getattr(aten, packet), variant or "default")] = partial(_for_each, packet[9:])
    return table


def _for_each(name: str, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """A list gives each call one of its items, and anything else is the same for all."""
    count = len(next(arg for arg in args if isinstance(arg, list | tuple)))
    each = [[arg[n] if isinstance(arg, list | tuple) else arg for arg in args] for n in range(count)]
    if name in ("addcmul", "addcdiv"):
        factors = [
            (own[3][n] if isinstance(own[3], torch.Tensor) else own[3]) if own[3:] else 1 for n, own in enumerate(each)
        ]
        return [x + k * (a * b if name == "addcmul" else a / b) for (x, a, b, *_), k in zip(each, factors, strict=True)]
    function = _EACH.get(name) or getattr(aten, name)
    return [function(*own, **kwargs) for own in each]


_EACH: dict[str, Callable[..., torch.Tensor]] = {
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "max": lambda x: x.amax(),
    "zero": torch.zeros_like,
}


def _logcumsumexp(x: torch.Tensor, axis: int) -> torch.Tensor:
    """Each step doubles how far back a sum reaches. One common shift would lose the small values at the start."""
    if not x.ndim:
        return x.clone()
    total, length, reach = x.double() if x.dtype == torch.float64 else x.float(), x.shape[axis], 1
    places = torch.arange(length).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    while reach < (length if isinstance(length, int) else 1 << 24):
        earlier = total.index_select(axis, (places.flatten() - reach).clamp_min(0))
        total, reach = torch.where(places >= reach, torch.logaddexp(total, earlier), total), 2 * reach
    return total.to(x.dtype)


def _mode(x: torch.Tensor, axis: int = -1, keepdim: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """The least of the most frequent values, and the last place that has it."""
    values, places = x.movedim(axis, -1).sort(stable=True)
    counts = torch.searchsorted(values, values, right=True) - torch.searchsorted(values, values)
    best = counts.argmax(-1, keepdim=True)
    last = best + counts.gather(-1, best) - 1
    value, place = (each.gather(-1, last).movedim(-1, axis) for each in (values, places))
    return (value, place) if keepdim else (value.squeeze(axis), place.squeeze(axis))


def _series(coefficients: tuple[float, ...], z: torch.Tensor) -> torch.Tensor:
    total = torch.zeros_like(z)
    for coefficient in reversed(coefficients):
        total = total / (z * z) + coefficient
    return total


def _lgamma(x: torch.Tensor) -> torch.Tensor:
    wide = x.double()
    y = torch.where(wide < 0, 1 - wide, wide)  # By reflection.
    z, near = y + _SHIFT, y.clamp_max(1e6)
    stepped = torch.where(
        y > near, _SHIFT * (y + (_SHIFT - 1) / 2).log(), torch.log(math.prod(near + n for n in range(_SHIFT)))
    )
    result = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + _series(_STIRLING, z) / z - stepped
    reflected = math.log(math.pi) - torch.sin(math.pi * (wide - wide.round())).abs().log() - result
    result = torch.where(wide.isinf(), math.inf, torch.where(wide < 0, reflected, result))
    return result.to(torch.result_type(x, 1.0))


def _digamma(x: torch.Tensor) -> torch.Tensor:
    wide = x.double()
    y = torch.where(wide < 0, 1 - wide, wide)
    z, part = y + _SHIFT, wide - wide.round()
    result = z.log() - 0.5 / z - _series(_DIGAMMA, z) / (z * z) - sum(1 / (y + n) for n in range(_SHIFT))
    reflected = torch.where(part == 0, math.nan, result - math.pi / torch.tan(math.pi * part))
    return torch.where(wide < 0, reflected, result).to(torch.result_type(x, 1.0))
