"""Gets all the files that serving a model needs: its own, its base model's and its adapters'."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from huggingface_hub import constants

from deployments.adapters.folders import is_path
from deployments.errors import LoadError
from deployments.files.downloads import Progress
from deployments.files.hub import with_retries
from deployments.files.names import VOCABULARY_FILES
from deployments.files.sources import Source, nanogpt_tokenizer
from deployments.protocol.specs import BaseSpec
from deployments.sizing.model_kind import read_kind


def pull(spec: BaseSpec, progress: Progress, warn: Callable[[str], None]) -> int:
    """Also moves a cached model to the hub's newest commit. Returns the size of its files.

    `local_files_only` is for serving, and does not count here. Raises LoadError.
    """
    spec = spec.model_copy(update={"local_files_only": False})
    model = Source.of(spec)
    if type(spec) is BaseSpec and not model.on_disk():  # before a long download, not after it
        model.weight_files(model.list_files())
        try:
            read_kind(spec.source)
        except LoadError as error:
            if not error.transient and not spec.revision:
                warn(f"Fleetserve cannot serve it: {error}")
    size_bytes = 0
    for source in _sources(spec):
        _update(source, spec, progress, warn)
        names = source.list_files()
        size_bytes += sum(names[name] for name in source.weight_files(names))
    names = model.list_files()
    if model.weight_files(names)[0].endswith(".pt") and names.keys().isdisjoint(VOCABULARY_FILES):
        nanogpt_tokenizer(local_files_only=False)
    return size_bytes


def download_sizes(specs: Mapping[str, BaseSpec]) -> dict[str, int]:
    """The bytes that each model has yet to download. What several share counts for the first."""
    sizes, counted = dict.fromkeys(specs, 0), set()
    for name, spec in specs.items():
        with suppress(LoadError):  # the plan names the cause
            for source in _sources(spec):
                for file, size_bytes in source.missing_files().items():
                    if (key := (source.repo_id, source.revision, file)) not in counted:
                        counted.add(key)
                        sizes[name] += size_bytes
    return sizes


def hold_downloads(spec: BaseSpec) -> None:
    """Keep them in the cache, even while no replica runs. It asks the hub nothing."""
    with suppress(LoadError):
        for source in _sources(spec.model_copy(update={"local_files_only": True})):
            source.hold()


def _sources(spec: BaseSpec) -> Iterator[Source]:
    """Lazily, since a model's base is named in its files."""
    yield (model := Source.of(spec))
    if base := model.base(model.list_files()):
        yield base
    adapters = getattr(spec, "adapters", None)
    for source in adapters.values() if isinstance(adapters, dict) else ():
        if not is_path(source):
            yield Source.of(BaseSpec(source=source, local_files_only=spec.local_files_only))


def _update(
    source: Source, spec: BaseSpec, progress: Progress, warn: Callable[[str], None]
) -> None:
    if not source.is_cached():
        with_retries(spec, lambda: source.download(progress))
    elif source.repo_id:
        try:
            source.download(progress)
        except LoadError as error:
            if not (error.transient or constants.is_offline_mode()):
                raise
            warn(f"{source} stays as it is in the cache, since the hub cannot be reached")
