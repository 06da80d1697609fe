"""A model's files on the Hugging Face Hub. What this node's cache knows of a commit is never asked again.

A file is absent only if the hub said so. The libraries' loaders take an outage for absence too, so they get a folder.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import tenacity

from orchestrator import text
from orchestrator.errors import JobError, Outage

ASKING_SECONDS, DOWNLOAD_SECONDS = 20.0, 120.0  # for which failing requests are retried
COMMIT = re.compile("[0-9a-f]{40}")
_TOP_CONFIGS = ("model_index.json", "config.json", "modular_model_index.json")
_WAIT = "Run the same command again when it is back."


def is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


def commit_of(repository: str, revision: str | None, key: str) -> str:
    """`key` is the setting that names the repository."""
    from huggingface_hub import errors

    problem = "cannot be asked under HF_HUB_OFFLINE" if is_offline() else "has no such model in diffusers' layout"
    try:
        if config := _top_config(repository, revision):
            return config.parent.name  # a snapshot is named after its commit
    except Outage as error:
        if revision:
            raise
        raise Outage(error.reason, f"{_WAIT} If {key} was meant as a folder, there is none: correct it.") from None
    except errors.GatedRepoError:
        raise _gated(repository) from None
    except errors.RevisionNotFoundError:
        raise JobError(f"The model {repository} has no revision '{revision}'. Correct model.revision.") from None
    except (OSError, ValueError):
        problem = "has no such model (a private one needs HF_TOKEN)"
    cause = f"there is no such folder, and the Hugging Face Hub {problem}"
    raise JobError(f"{key} {repository} is unknown: {cause}. Correct it.")


def _top_config(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    cached = {name: try_to_load_from_cache(repository, name, revision=revision) for name in _TOP_CONFIGS}
    here = next((Path(path) for path in cached.values() if isinstance(path, str)), None)
    if is_offline() or (here and COMMIT.fullmatch(revision or "")):
        return here
    try:
        for name in _TOP_CONFIGS:
            if path := _download(repository, name, revision, ASKING_SECONDS):
                return path
    except Outage:
        if here is None:
            raise
        return here
    return None


def _known(repository: str, commit: str, name: str) -> bool | None:
    """Whether the commit has the file, if this node's cache can tell."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    if (found := try_to_load_from_cache(repository, name, revision=commit)) is not None:
        return isinstance(found, str)  # or a mark that the hub said it has none
    with suppress(errors.CachedRepoTreeNotFoundError):  # downloading a whole pipeline leaves its list of files
        return any(file.path == name for file in get_cached_repo_tree(repository, revision=commit))
    return None


def is_cached(repository: str, commit: str, name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(repository, name, revision=commit), str)


def has(repository: str, commit: str, name: str) -> bool:
    """Without downloading it. Under HF_HUB_OFFLINE, the model is the files that this node has."""
    if is_offline():
        return is_cached(repository, commit, name)
    if (answer := _known(repository, commit, name)) is not None:
        return answer
    return _ask(repository, commit, name, ASKING_SECONDS, dry_run=True) is not None


def fetch(repository: str, commit: str, name: str, seconds: float | None = None) -> Path:
    """The file on this node. Raises `FileNotFoundError` if the commit has none."""
    if _known(repository, commit, name) is False:
        raise FileNotFoundError(name)
    if (path := _ask(repository, commit, name, ASKING_SECONDS if seconds is None else seconds)) is None:
        raise FileNotFoundError(name)
    return path


def download(repository: str, commit: str, names: Sequence[str]) -> None:
    """Into the commit's `snapshot`."""
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda name: fetch(repository, commit, name, DOWNLOAD_SECONDS), names))
    except FileNotFoundError as error:
        raise JobError(f"The model {repository} has no {error}. Choose another model.revision, or model.") from None


def snapshot(repository: str, commit: str) -> Path:
    """The folder of the commit's files on this node."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "snapshots", commit)


def _ask(repository: str, commit: str, name: str, seconds: float, dry_run: bool = False) -> Path | None:
    from huggingface_hub import errors

    try:
        return _download(repository, name, commit, seconds, dry_run)
    except errors.GatedRepoError:
        raise _gated(repository) from None
    except OSError as error:
        if is_offline():
            cause = f"{name} of the model {repository} is not on this node, and HF_HUB_OFFLINE is set"
            raise JobError(f"{cause}. Unset it, or download the whole model.") from None
        remedy = "Check HF_TOKEN, and that HF_HOME is writable and has room"
        raise JobError(f"Cannot download {name} of the model {repository}: {_reason(error)}. {remedy}.") from None


def _download(repository: str, name: str, revision: str | None, seconds: float, dry_run: bool = False) -> Path | None:
    """None for a file that is absent. The library retries some requests too, and waits out a rate limit."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_delay(seconds),
        wait=tenacity.wait_exponential(multiplier=0.5, max=10),
    )
    try:
        found = retrying(hf_hub_download, repository, name, revision=revision, dry_run=dry_run)
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        if _status(error) != 404:  # a mirror's answer may lack the header that tells the library what is missing
            raise
        return None
    except tenacity.RetryError as error:
        reason = _reason(error.last_attempt.exception() or error)
        raise Outage(f"The Hugging Face Hub stayed unreachable for the model {repository} ({reason}).", _WAIT) from None
    return Path(found if isinstance(found, str) else found.local_path)


def _gated(repository: str) -> JobError:
    return JobError(f"The model {repository} is gated. Accept its terms on the hub and set HF_TOKEN.")


def _may_pass(error: BaseException) -> bool:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    if status := _status(error):
        return status in (408, 429) or status >= 500
    # A proxy's error page lacks the hub's headers. The last three are from Xet's client.
    passing = httpx.TransportError | errors.FileMetadataError | ConnectionError | TimeoutError | RuntimeError
    return isinstance(_cause(error), passing) and not is_offline()


def _cause(error: BaseException) -> BaseException:
    from huggingface_hub import errors

    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def _reason(error: BaseException) -> str:
    if status := _status(error):
        return f"HTTP {status}"
    return text.redact(text.first_line(_cause(error))).rstrip(".") or type(_cause(error)).__name__
