"""Addresses on the Hugging Face Hub: `hf://owner/repo`, with or without more, and the URLs of its web pages."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from urllib.parse import unquote

from graphkiln.base.errors import GraphkilnError

# A scheme may have one slash, which is all that pathlib leaves of two.
_URL = re.compile(r"(hf|https?):/", re.IGNORECASE)
_HOST = r"(?i:(?:www\.)?(?:huggingface|hf)\.co)/"
_REPO = r"(?P<repo>[\w.-]+/[\w.-]+)"
_REVISION = r"(?P<revision>refs/pr/\d+|[^/:?#]+)"
_TAG = r":(?P<tag>[\w.-]+)"
_FORMS = (
    rf"(?i:hf)://?(?:models/)?{_REPO}(?:@{_REVISION})?(?:{_TAG}|/(?P<path>.*))?",
    rf"(?i:hf)://?(?:models/)?{_REPO}{_TAG}@{_REVISION}",
)
_WEB_FORM = (
    rf"(?i:https?://?)?{_HOST}{_REPO}"
    rf"(?:{_TAG}|/(?:blob|raw|resolve|tree)/{_REVISION}(?:/(?P<path>[^?#]*))?|/)?(?:[?#].*)?"
)
_ROOT = PurePosixPath()
_OTHER_KIND = re.compile(rf"(?:hf://?|(?:https?://?)?{_HOST})(datasets|spaces|buckets|collections)/")


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None = None
    path: PurePosixPath = _ROOT  # Of a file or a folder in the repository.
    tag: str | None = None  # A quantization, such as Q4_K_M, which stands for the GGUF file that has it in its name.

    @staticmethod
    def parse(text: str) -> "Address":
        parts = _parts(text)
        path = (parts.get("path") or "").removesuffix("/")
        if other := _OTHER_KIND.match(text):
            raise GraphkilnError(f"{text!r:.200} is among the hub's {other[1]}, and only its models can be opened")
        if not parts or parts["repo"].startswith("models/") or (path and {"", ".", ".."} & set(path.split("/"))):
            raise GraphkilnError(
                f"{text!r:.200} is not the address of a model on the Hugging Face Hub; write hf://owner/repo/file,"
                " hf://owner/repo for a checkpoint, or hf://owner/repo:Q4_K_M for one of its GGUF files"
            )
        revision = unquote(parts["revision"]) if "revision" in parts else None
        return Address(parts["repo"], revision, PurePosixPath(path), parts.get("tag"))

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        path = f"/{self.path}" if self.path.parts else ""
        return f"hf://{self.repo}{revision}{f':{self.tag}' if self.tag else path}"

    def __truediv__(self, name: str) -> "Address":
        return replace(self, path=self.path / name, tag=None)

    @property
    def parent(self) -> "Address":
        return replace(self, path=self.path.parent)


def is_address(text: str) -> bool:
    """Without a scheme, a host's name may also be that of a folder, as `wget -r` makes one."""
    return bool(_URL.match(text) or (re.match(_HOST, text) and not os.path.lexists(text)))


def _parts(text: str) -> dict[str, str]:
    for form in (*_FORMS, _WEB_FORM):
        if match := re.fullmatch(form, text, re.ASCII):
            parts = {name: part for name, part in match.groupdict().items() if part is not None}
            if form is _WEB_FORM and "path" in parts:
                parts["path"] = unquote(parts["path"])
            return parts
    return {}
