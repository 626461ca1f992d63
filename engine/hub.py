"""Files on the Hugging Face Hub, by addresses such as `hf://owner/repo/file`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from graphkiln.base.errors import GraphkilnError

SCHEME = "hf:/"  # With one slash, which is all that pathlib leaves of two.
_ADDRESS = re.compile(r"hf://?(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<file>.+)", re.ASCII)


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str | None
    file: PurePosixPath

    @staticmethod
    def parse(address: str) -> "HubFile":
        match = _ADDRESS.fullmatch(address)
        if not match or {"", ".", ".."} & set(match["file"].split("/")):
            raise GraphkilnError(
                f"{address!r} is not the address of a file; write hf://owner/repo/file or hf://owner/repo@revision/file"
            )
        return HubFile(match["repo"], match["revision"] and unquote(match["revision"]), PurePosixPath(match["file"]))

    def __str__(self) -> str:
        return f"hf://{self.repo}{f'@{self.revision}' if self.revision else ''}/{self.file}"

    def download(self) -> Path:
        """The copy in the hub client's cache, which also serves when the hub cannot be reached."""
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repo, str(self.file), revision=self.revision))
        except Exception as error:  # Each release of the client lets through those of another HTTP library.
            raise GraphkilnError(f"cannot download {self}: {_explain(error)}") from error

    def sibling(self, name: str, copy: Path) -> "HubFile":
        """A file beside this one, from the commit that `copy` is of, even if the branch has moved on since."""
        commit = copy.parents[len(self.file.parts) - 1].name
        return replace(self, revision=commit, file=self.file.parent / name)


def _explain(error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login`"
    match error:
        case errors.GatedRepoError():
            return f"the repository is gated; accept its terms on the hub, and {log_in}"
        case errors.RepositoryNotFoundError():
            return f"there is no such repository; check its name or, if it is private, {log_in}"
        case errors.RevisionNotFoundError():
            return "the repository has no such branch, tag or commit"
        case errors.LocalEntryNotFoundError(__cause__=errors.HfHubHTTPError() as refusal):
            return f"the hub answered with status {refusal.response.status_code}, and there is no copy from before"
        case errors.LocalEntryNotFoundError():
            return "the hub cannot be reached, and there is no copy from before; check the network and HF_HUB_OFFLINE"
        case errors.EntryNotFoundError():
            return "the repository has no such file"
    return " ".join(str(error).split()) or type(error).__name__
