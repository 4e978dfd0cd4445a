"""Talks to the hub and reads its cache. Every failure becomes a LoadError that names its cause."""

import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    HfApi,
    ModelInfo,
    constants,
    errors,
    get_cached_repo_tree,
    get_session,
    snapshot_download,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars, httpx

from deployments.errors import LoadError
from deployments.protocol.specs import BaseSpec

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_TRANSIENT_STATUSES = (408, 429, *range(500, 600))


def silence_client() -> None:
    """For a command, which shows its own progress and gives a failure one line."""
    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="huggingface_hub|" + __name__)
    disable_progress_bars()


def with_retries(spec: BaseSpec, action: Callable[[], Result]) -> Result:
    """Tries again after a transient LoadError, as often as the spec says."""
    for _ in range(spec.load_retries):
        try:
            return action()
        except LoadError as error:
            if not error.transient:
                raise
            logger.warning("%s. Trying again in %g s", error, spec.load_retry_delay_s)
        time.sleep(spec.load_retry_delay_s)
    return action()


def repo_info(repo_id: str, revision: str | None) -> ModelInfo:
    timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
    return HfApi().model_info(repo_id, revision=revision, files_metadata=True, timeout=timeout_s)


def download(repo_id: str, commit: str, names: Sequence[str]) -> Path:
    """By commit, so that a branch that moves meanwhile cannot mix two versions."""
    if _bound_wait not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_bound_wait)
    try:
        folder = snapshot_download(repo_id, revision=commit, allow_patterns=[*map(escape, names)])
    except RuntimeError as error:  # how Xet, the hub's file storage, reports a failed transfer
        raise ConnectionError(error) from error
    # When the hub fails to list the files, the client returns whatever the cache has.
    if missing := [name for name in names if not Path(str(folder), name).is_file()]:
        raise ConnectionError(f"the hub failed before {missing[0]} was fetched")
    return Path(str(folder))


def repo_cache(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"))


def cached_snapshot(repo_id: str, revision: str | None) -> Path:
    """Where the cache has that revision, if it has it."""
    ref = _ref(repo_id, revision)
    commit = ref.read_text() if ref.is_file() else revision or "main"
    return repo_cache(repo_id) / "snapshots" / commit


def remember_commit(repo_id: str, revision: str | None, commit: str) -> None:
    """Lets the cache answer for a branch or tag, without the hub."""
    if revision != commit:
        ref = _ref(repo_id, revision)
        with suppress(OSError):  # a read-only cache
            ref.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=repo_cache(repo_id)) as scratch:
                (partial := Path(scratch, "ref")).write_text(commit)
                partial.replace(ref)


def cached_listing(repo_id: str, commit: str) -> list[str]:
    """All the repository's files, if a download has recorded them."""
    try:
        return [each.path for each in get_cached_repo_tree(repo_id, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return []


@contextmanager
def explaining_errors(repo_id: str, revision: str | None) -> Iterator[None]:
    """Any other error is a bug, and passes as it is."""
    try:
        yield
    except (OSError, httpx.HTTPError, errors.HFValidationError, errors.XetDownloadError) as error:
        raise _explain(error, repo_id, revision) from error


def _bound_wait(request: httpx.Request) -> None:
    """The client would wait for a repository's listing for ever."""
    if request.extensions["timeout"]["read"] is None:
        request.extensions["timeout"] = httpx.Timeout(constants.HF_HUB_DOWNLOAD_TIMEOUT).as_dict()


def _explain(error: BaseException, repo_id: str, revision: str | None) -> LoadError:
    match error:
        case errors.LocalEntryNotFoundError(__cause__=BaseException() as cause):
            return _explain(cause, repo_id, revision)  # the client fell back on the cache in vain
        case errors.OfflineModeIsEnabled():
            wanted = f"{repo_id} at {revision}" if revision else repo_id
            return LoadError(
                f"{wanted} is not in the cache, or only in part, and the hub is off limits. "
                "Download it once without `local_files_only` and HF_HUB_OFFLINE"
            )
        case errors.GatedRepoError():
            return LoadError(
                f"{repo_id} is gated. Accept its licence on the hub, and set HF_TOKEN on every node"
            )
        case errors.RevisionNotFoundError():
            return LoadError(f"{repo_id} has no revision '{revision}'")
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return LoadError(
                f"{repo_id} is neither a local path nor on the hub. If it is private, set HF_TOKEN"
            )
        case errors.HfHubHTTPError():
            status = error.response.status_code
            return LoadError(
                f"the hub answered {status} for {repo_id}", status in _TRANSIENT_STATUSES
            )
        case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError):
            return LoadError(f"cannot store {repo_id}: {error}. HF_HUB_CACHE moves the cache")
    return LoadError(f"cannot download {repo_id}: {type(error).__name__}: {error}", transient=True)


def _ref(repo_id: str, revision: str | None) -> Path:
    return repo_cache(repo_id) / "refs" / (revision or "main")
