"""A model that is split over files, `name-00001-of-00003.gguf` and so on. Only the first has its metadata."""

from pathlib import Path

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import reading
from graphkiln.frontends.checkpoints.checkpoint import Locate
from graphkiln.frontends.gguf.config import GgufConfig
from graphkiln.frontends.gguf.file import GgufFile


def open_whole(path: Path, locate: Locate) -> GgufFile:
    """The first part, with the tensors of them all."""
    file = GgufFile(path)
    number, count, tensors = place = _place(file)
    if count == 1:
        return file
    if number != 1:
        raise GraphkilnError(f"this is {_describe(place)}; open the first, whose name ends in {_ending(1, count)}")
    if (stem := path.name.removesuffix(_ending(1, count))) == path.name:
        raise GraphkilnError(
            f"this is {_describe(place)}, and the others are found by its name, which must end in {_ending(1, count)}"
        )
    for number in range(2, count + 1):
        name = stem + _ending(number, count)
        found = locate(name)
        with reading(name):
            part = GgufFile(found)
            if (actual := _place(part)) != (expected := (number, count, tensors)):
                raise GraphkilnError(f"this should be {_describe(expected)}, but it is {_describe(actual)}")
            if repeated := part.unread.keys() & file.unread.keys():
                raise GraphkilnError(f"this is a part of another model: an earlier one has {min(repeated)!r} too")
        file.unread |= part.unread
    if len(file.unread) != tensors:
        raise GraphkilnError(
            f"its {count} parts are not of one model: they have {len(file.unread)} tensors, not {tensors}"
        )
    return file


def _place(file: GgufFile) -> tuple[int, int, int]:
    """Which part a file is, from 1, of how many, and how many tensors they have between them."""
    keys = GgufConfig(file, "split")
    if (count := keys.count("count")) <= 1:
        return 1, 1, len(file.unread)
    return keys.count("no") + 1, count, keys.size("tensors.count")


def _describe(place: tuple[int, int, int]) -> str:
    return "part {} of {} of a model with {} tensors".format(*place)


def _ending(number: int, count: int) -> str:
    return f"-{number:05}-of-{count:05}.gguf"
