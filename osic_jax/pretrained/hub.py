"""Files from the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from osic_jax.errors import OsicError


class HubError(OsicError):
    """The hub did not give a file. The message says why, and what to do."""


def is_hub_id(name: str) -> bool:
    """A hub id is `owner/name`, or `owner/name@revision` for a branch, a tag or a commit."""
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+(/\w[\w.-]*)*)?", name) is not None


def _repository_and_revision(name: str, revision: str | None) -> tuple[str, str | None]:
    repository, _, named = name.partition("@")
    return repository, revision or named or None


def _cause(error: BaseException | None) -> BaseException | None:
    """The client reports whatever else stopped it as a file that isn't in its cache."""
    from huggingface_hub import errors

    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


def _advice(error: Exception, name: str, file: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    match cause := _cause(error):
        case errors.GatedRepoError():
            return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {log_in}."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return f"The Hugging Face hub has no repository {name}. Check the spelling. If it is private, {log_in}."
        case errors.RevisionNotFoundError():
            return f"{name} on the Hugging Face hub has no revision {revision}."
        case errors.RemoteEntryNotFoundError() if file.endswith(".safetensors"):
            return (
                f"{name} on the Hugging Face hub has no {file}, and pickled weights (.bin, .pth) are never loaded. "
                "If you trust them, load them in timm or transformers and save them as one safetensors file."
            )
        case errors.RemoteEntryNotFoundError():
            return f"{name} on the Hugging Face hub has no {file}."
        case errors.HfHubHTTPError():
            status = cause.response.status_code
            mend = f"If it needs a token, or yours has expired, {log_in}" if status in (401, 403) else "Try again later"
            return f"The Hugging Face hub answered HTTP {status} for {file} of {name}. {mend}."
        case OSError(errno=int()) if not isinstance(cause, ConnectionError | TimeoutError):
            return f"Could not store {file} of {name} ({cause}). Make room, or set HF_HOME to another folder."
        case _ if constants.HF_HUB_OFFLINE:
            return f"{file} of {name} is not in the cache, and HF_HUB_OFFLINE forbids downloading it. Unset that."
    return (
        f"The Hugging Face hub can't be reached ({type(cause).__name__}), and {file} of {name} is not in the cache. "
        "Check the network and any proxy, or run this once where there is a network, with the same HF_HOME."
    )


def fetch(name: str, files: Sequence[str], revision: str | None = None) -> list[Path]:
    """Returns the files' paths. The cache is tried first, since compute nodes often have no network."""
    import huggingface_hub

    name, revision = _repository_and_revision(name, revision)
    paths: list[Path] = []
    try:
        cached = [huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in files]
        has_all = all(isinstance(path, str) for path in cached)
        for file, path in zip(files, cached, strict=True):
            paths.append(Path(str(path if has_all else huggingface_hub.hf_hub_download(name, file, revision=revision))))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        raise HubError(_advice(error, name, files[len(paths)], revision)) from error
    return paths


def is_cached(name: str, file: str, revision: str | None = None) -> bool:
    import huggingface_hub

    name, revision = _repository_and_revision(name, revision)
    return isinstance(huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str)


def fetch_if_there(name: str, file: str, revision: str | None = None) -> list[Path]:
    """Returns the file in a list, which is empty if the repository has no such file."""
    import huggingface_hub

    name, revision = _repository_and_revision(name, revision)
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str | None):
        return []
    try:
        return fetch(name, [file], revision)
    except HubError as error:
        # By its status, since a mirror may send none of the hub's error codes.
        cause = _cause(error.__cause__)
        if isinstance(cause, huggingface_hub.errors.HfHubHTTPError) and cause.response.status_code == 404:
            return []
        raise
