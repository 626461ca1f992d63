"""From a path or an address to a file or a checkpoint's folder on this machine, and to the files beside that."""

import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath, PurePosixPath

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import reading
from graphkiln.engine import hub
from graphkiln.engine.addresses import Address, is_address
from graphkiln.engine.listings import file_with_tag, no_checkpoint
from graphkiln.engine.sources import SUFFIX
from graphkiln.frontends.checkpoints.names import CONFIG, is_checkpoint_file

_MODEL_SUFFIXES = (".onnx", ".gguf", ".gkir", SUFFIX)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)


@dataclass(frozen=True)
class Location:
    path: Path  # Absolute, since an instrument may ask after a change of directory. Its links are not followed.
    given: Path | Address  # What errors call it.
    is_folder: bool = False

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def short_path(self) -> Path:
        """As the user wrote it, which an error of the system repeats. It holds until a change of directory."""
        return self.given if isinstance(self.given, Path) else self.path

    @property
    def folder(self) -> Path:
        return self.path if self.is_folder else self.path.parent

    def fetch(self, name: str) -> None:
        """If the model came from the hub, so does this file of its folder, and from the same commit."""
        if remote := self._remote(name):
            hub.download(remote)

    def find(self, name: str) -> Path | None:
        """A file that the folder may lack."""
        is_here = self.is_folder and name == CONFIG  # It has told the commit.
        if not is_here and (remote := self._remote(name)):
            outside = remote.path.parts[:1] in ((), ("..",), ("/",))
            return None if outside else hub.download_if_there(remote)
        return self.folder / name if os.path.isfile(self.folder / name) else None  # noqa: PTH113 (it never raises)

    def no_checkpoint(self) -> GraphkilnError:
        if isinstance(self.given, Address):
            return no_checkpoint(self.given, hub.list_files(self.given))
        with reading(self.given):
            paths = [*self.path.glob("[!.]*"), *self.path.glob("[!.]*/*")]
            names = sorted(path.relative_to(self.path).as_posix() for path in paths if path.is_file())
        return no_checkpoint(self.given, names)

    def _remote(self, name: str) -> Address | None:
        if not isinstance(self.given, Address):
            return None
        file, copy = (self.given / CONFIG, self.path / CONFIG) if self.is_folder else (self.given, self.path)
        return replace(hub.pinned(file, copy), path=PurePosixPath(posixpath.normpath(file.path.parent / name)))


def locate(source: str | os.PathLike[str]) -> Location:
    """Of an address, it downloads the file, or a checkpoint's config."""
    if isinstance(source, Location):
        return source
    if "\0" in (text := os.fspath(source)):
        raise GraphkilnError(f"{text!r:.60} is not a path; pass a file's name, not its content")
    given = Address.parse(text) if is_address(text) else Path(text)
    _refuse_part_of_checkpoint(given)
    if isinstance(given, Address):
        return _download(given)
    if not text:
        raise GraphkilnError("the model's path is empty")
    if _REPOSITORY.fullmatch(text) and _suffix(given) not in _MODEL_SUFFIXES and not os.path.lexists(given.parent):
        raise GraphkilnError(f"there is no file or folder {text}; for a repository on the hub, write hf://{text}")
    return Location(given.absolute(), given, os.path.isdir(given))  # noqa: PTH112 (it never raises)


def suffix_of(source: str | os.PathLike[str]) -> str:
    """In lower case, and without a URL's query."""
    return _suffix(Address.parse(text) if is_address(text := os.fspath(source)) else Path(text))


def model_name(source: str) -> str:
    """What a server's clients call a language model: its file, its folder, or its repository with any tag."""
    given = Address.parse(source) if is_address(source) else Path(source)
    if _suffix(given) in _MODEL_SUFFIXES or os.path.isfile(source):  # noqa: PTH113 (it never raises)
        return _last_part(given).stem
    if isinstance(given, Address):
        return f"{given.repo}:{given.tag}" if given.tag else given.repo
    return Path(os.path.abspath(given)).name  # noqa: PTH100 (it also removes "..")


def _last_part(given: Path | Address) -> PurePath:
    return PurePath((given.path if isinstance(given, Address) else given).name)


def _suffix(given: Path | Address) -> str:
    return _last_part(given).suffix.lower()


def _refuse_part_of_checkpoint(given: Path | Address) -> None:
    name = _last_part(given).name
    if _suffix(given) == ".safetensors":
        raise GraphkilnError(f"{given} holds only weights; name its folder, {given.parent}, which must have {CONFIG}")
    if is_checkpoint_file(name) or name.startswith("pytorch_model.bin"):
        raise GraphkilnError(f"{given} is only a part of a checkpoint; name its folder, {given.parent}")


def _download(address: Address) -> Location:
    if address.tag:
        address = address / _tagged_file(address)
    if _suffix(address) in _MODEL_SUFFIXES:
        return Location(hub.download(address), address)
    if config := hub.download_if_there(address / CONFIG):
        return Location(config.parent, address, is_folder=True)
    if address.path.parts and (file := hub.download_if_there(address)) and file.is_file():
        return Location(file, address)
    raise no_checkpoint(address, hub.list_files(address))


def _tagged_file(address: Address) -> str:
    try:
        names = hub.list_files(address)
    except GraphkilnError:
        with suppress(GraphkilnError):
            return file_with_tag(address, hub.list_copies(address))
        raise
    return file_with_tag(address, names)
