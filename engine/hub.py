"""Downloads from the Hugging Face Hub, into its client's cache, which also serves when the hub cannot be reached.

Each release of the client lets through the errors of another HTTP library, so all errors are caught.
"""

from dataclasses import replace
from pathlib import Path

from graphkiln.base.errors import GraphkilnError
from graphkiln.engine.addresses import Address

_UNREACHABLE = "the hub cannot be reached, and there is no copy from before; check the network and HF_HUB_OFFLINE"


def download(file: Address) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(file.repo, str(file.path), revision=file.revision))
    except Exception as error:
        raise GraphkilnError(f"cannot download {file}: {_explain(error)}") from error


def download_if_there(file: Address) -> Path | None:
    """The client remembers which files a commit lacks, which saves a request for each."""
    from huggingface_hub import try_to_load_from_cache

    known = try_to_load_from_cache(file.repo, str(file.path), revision=file.revision) if _is_commit(file) else None
    if known is not None and not isinstance(known, str):
        return None
    try:
        return download(file)
    except GraphkilnError as error:
        if _means_absent(file, error.__cause__):
            return None
        raise


def pinned(file: Address, copy: Path) -> Address:
    """At the commit that `copy` is of, even if the branch has moved on since."""
    return replace(file, revision=copy.parents[len(file.path.parts) - 1].name)


def list_files(folder: Address) -> list[str]:
    """The paths of all the files in a folder and below it, from that folder."""
    from huggingface_hub import constants, errors, model_info

    try:  # Without a network this fails at once, where `list_repo_files` keeps trying for half a minute.
        files = model_info(folder.repo, revision=folder.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).siblings
    except Exception as error:
        answered = isinstance(error, errors.HfHubHTTPError | errors.HFValidationError)
        raise GraphkilnError(f"cannot download {folder}: {_explain(error) if answered else _UNREACHABLE}") from error
    paths = [file.rfilename for file in files or ()]
    prefix = f"{folder.path}/" if folder.path.parts else ""
    return sorted(path.removeprefix(prefix) for path in paths if path.startswith(prefix))


def list_copies(address: Address) -> list[str]:
    """The paths of the repository's files that have been downloaded."""
    from huggingface_hub import snapshot_download

    try:
        root = Path(
            snapshot_download(address.repo, revision=address.revision, local_files_only=True, allow_patterns=[])
        )
    except Exception:
        return []
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())


def _is_commit(address: Address) -> bool:
    return len(revision := address.revision or "") == 40 and set(revision) <= set("0123456789abcdef")


def _means_absent(file: Address, error: BaseException | None) -> bool:
    """Offline, the copies from before are all that there is. One failed request says nothing about the file."""
    from huggingface_hub import errors

    if not isinstance(error, errors.LocalEntryNotFoundError):
        return isinstance(error, errors.EntryNotFoundError)
    if isinstance(refusal := error.__cause__, errors.HfHubHTTPError):
        return refusal.response.status_code in (403, 404)
    try:
        return file.path.name not in list_files(file.parent)
    except GraphkilnError:
        return True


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
            return _refused(refusal.response.status_code)
        case errors.LocalEntryNotFoundError():
            return _UNREACHABLE
        case errors.EntryNotFoundError():
            return "the repository has no such file"
        case errors.HfHubHTTPError():
            return _refused(error.response.status_code)
    return " ".join(str(error).split()) or type(error).__name__


def _refused(status: int) -> str:
    return f"the hub answered with status {status}, and there is no copy from before"
