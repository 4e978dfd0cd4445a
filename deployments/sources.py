"""Finds a model's files: a local path, the hub's cache, or a download, in that order.

A model whose files are cached never causes a request to the hub. To move to a newer commit, set
`revision`.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    ModelInfo,
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
)
from huggingface_hub.file_download import repo_folder_name

from deployments import source_files as files
from deployments.adapters import linked_folder
from deployments.errors import LoadError
from deployments.source_files import pick_weights as pick_weights
from deployments.specs import BaseSpec, EmbeddingSpec

_BUILTIN, _BUNDLED = "builtin:", Path(__file__).with_name("bundled")
_HUB_HOST = re.compile(r"^(https://)?(hf|huggingface)\.co/")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:[/:](.+))?")


@dataclass(frozen=True)
class Source:
    """A local folder or a hub repository, and perhaps one weight file or GGUF type within it."""

    folder: Path | None = None
    repo_id: str = ""
    file: str | None = None
    revision: str | None = None
    local_files_only: bool = False
    gguf_type: str | None = None  # such as Q4_K_M
    needs_modules: bool = False  # a snapshot without its sentence-transformers files is incomplete

    @classmethod
    def of(cls, spec: BaseSpec) -> "Source":
        is_embedder = isinstance(spec, EmbeddingSpec)
        common = cls(local_files_only=spec.local_files_only, needs_modules=is_embedder)
        path = Path(spec.source).expanduser()
        if spec.source.startswith(_BUILTIN):
            path = _BUNDLED / f"{spec.source.removeprefix(_BUILTIN)}.gguf"
            if not path.is_file():
                known = ", ".join(_BUILTIN + each.stem for each in _BUNDLED.glob("*.gguf"))
                raise LoadError(f"there is no {spec.source}; the built-in models are: {known}")
        if path.is_dir():
            return replace(common, folder=path.absolute())
        if path.is_file():
            return replace(common, folder=path.absolute().parent, file=path.name)
        folder, _, gguf_type = str(path).rpartition(":")
        if folder and Path(folder).is_dir():
            return replace(common, folder=Path(folder).absolute(), gguf_type=gguf_type)
        match = _HUB_ID.fullmatch(_HUB_HOST.sub("", spec.source))
        if match is None or match[1].endswith(files.WEIGHT_SUFFIXES):
            raise LoadError(
                f"{path} does not exist on this machine. On a cluster, a local path must exist on "
                "every node: mount it, or use a hub id"
            )
        hub = replace(common, repo_id=match[1], revision=spec.revision)
        if (match[2] or "").endswith(files.WEIGHT_SUFFIXES):
            return replace(hub, file=match[2])
        return replace(hub, gguf_type=match[2])

    def on_disk(self) -> Path | None:
        """The folder, if everything needed to load the model is there already."""
        folder = self._own_folder()
        with suppress(LoadError):  # whoever reads the model reports it
            if folder and (base := self.base(self._sizes(folder))) and not base.on_disk():
                return None
        return folder

    def list_files(self) -> dict[str, int]:
        """The size in bytes of each file, by name. Downloads nothing."""
        if folder := self._own_folder():
            return self._sizes(folder)
        return {file.rfilename: file.size or 0 for file in self._hub_info().siblings or ()}

    def weight_files(self, names: Collection[str]) -> list[str]:
        """Which of `names` hold the weights."""
        if self.gguf_type:
            weights = files.gguf_models(names, self.gguf_type)
            if not weights:
                others = ", ".join(files.gguf_models(names)) or "none at all"
                raise LoadError(
                    f"{self} has no GGUF file of type {self.gguf_type}; it has {others}"
                )
        elif not (weights := [self.file] if self.file else pick_weights(names)):
            raise LoadError(f"{self} has no weight file")
        if len(weights) > 1 and weights[0].endswith((".gguf", ".onnx")):
            raise LoadError(f"{self} has several models; add one to `source`: {', '.join(weights)}")
        if weights[0].endswith(".gguf"):
            weights = files.gguf_parts(weights[0])
        if missing := [name for name in weights if name not in names]:
            raise LoadError(f"{self} has no {missing[0]}")
        return weights

    def base(self, names: Collection[str]) -> "Source | None":
        """The model that this is a PEFT adapter for, if `names` are an adapter's files."""
        adapter = files.adapter_weights(names)
        if not adapter or self.weight_files(names) != adapter:
            return None
        config = self.read_json(files.ADAPTER_CONFIG)
        if config.get("num_virtual_tokens") or config.get("alora_invocation_tokens"):
            raise LoadError(
                f"{self} is a kind of adapter that cannot be merged into its base model"
            )
        name = config.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise LoadError(f"{files.ADAPTER_CONFIG} in {self} has no base_model_name_or_path")
        if self.folder and (self.folder / name).is_dir():
            name = str(self.folder / name)
        spec = (EmbeddingSpec if self.needs_modules else BaseSpec)(
            source=name, revision=config.get("revision"), local_files_only=self.local_files_only
        )
        try:
            base = Source.of(spec)
            base_names = base.list_files()
            if base.weight_files(base_names) == files.adapter_weights(base_names):
                raise LoadError("it is an adapter too")
        except LoadError as error:
            message = f"{self} is an adapter, and {files.ADAPTER_CONFIG} names {name} as its base"
            raise LoadError(f"{message}: {error}", error.transient) from error
        return base

    def identity(self) -> str:
        """Changes when the weights do: the hub's commit, or a digest of sizes and times."""
        names = self.list_files()
        if self.folder:
            read = self.weight_files(names)
            if not read[0].endswith(".gguf"):  # which holds its own config and tokenizer
                read += sorted(files.side_files(names))
            stats = [(name, names[name], (self.folder / name).stat().st_mtime_ns) for name in read]
            own = _digest(stats)
        else:  # a snapshot is named after its commit
            own = folder.name if (folder := self._own_folder()) else str(self._hub_info().sha)
        return _digest([own, base.identity()]) if (base := self.base(names)) else own

    def public_name(self, written: str) -> str:
        """What clients see of a `source` that was written so: no directory of the server."""
        return Path(self.file or self.folder).name if self.folder else written

    def fetch_file(self, name: str) -> Path:
        """One file, such as config.json."""
        if folder := self._own_folder():
            if not (folder / name).is_file():
                raise LoadError(f"{self} has no {name}")
            return folder / name
        with self.explaining_errors():
            # Not with `local_files_only`: even then, the client looks up its user agent online.
            if self.local_files_only:
                raise errors.OfflineModeIsEnabled
            return Path(hf_hub_download(self.repo_id, name, revision=self.revision))

    def read_json(self, name: str, expected: type = dict) -> Any:
        try:
            content = json.loads(self.fetch_file(name).read_bytes())
        except ValueError as error:
            raise LoadError(f"{name} in {self} is not JSON: {error}") from error
        if not isinstance(content, expected):
            raise LoadError(f"{name} in {self} does not hold a {expected.__name__}")
        return content

    def fetch(self) -> Path:
        """The folder with the weights, config and tokenizer. A named `file` lies within it.

        For an adapter, it is the folder that `adapters` describes.
        """
        folder = self._own_folder() or self._download()
        if base := self.base(self._sizes(folder)):
            base_folder = base.fetch()
            key = _digest([str(folder), str(base_folder), self.identity()])
            return linked_folder(folder, base_folder, key)
        return folder

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn the hub client's errors into a LoadError with the remedy."""
        try:
            yield
        except errors.GatedRepoError as error:
            raise LoadError(
                f"{self} is gated. Accept its licence on the hub, and set HF_TOKEN on every node"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise LoadError(f"{self} has no revision '{self.revision}'") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise LoadError(
                f"{self} is neither a local path nor on the hub. If it is private, set HF_TOKEN"
            ) from error
        except (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
            raise LoadError(f"{self} is not in the cache, and the hub is off limits") from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            transient = status == 429 or status >= 500
            raise LoadError(f"the hub answered {status} for {self}", transient) from error
        except LoadError:
            raise
        except Exception as error:  # the HTTP client's own, or a full disk
            raise LoadError(f"cannot download {self}: {error}", transient=True) from error

    def __str__(self) -> str:
        return str(self.folder or self.repo_id)

    def _hub_info(self) -> ModelInfo:
        with self.explaining_errors():
            if self.local_files_only:
                raise errors.OfflineModeIsEnabled
            return HfApi().model_info(self.repo_id, revision=self.revision, files_metadata=True)

    def _download(self) -> Path:
        names = self.list_files()
        wanted = self.weight_files(names)
        if not wanted[0].endswith(".gguf"):
            wanted += [n for n in names if n.startswith(f"{wanted[0]}_data")]  # ONNX's large form
            wanted += files.side_files(names)
            if files.MODULES_FILE in names:
                for folder in files.module_folders(self.read_json(files.MODULES_FILE, list)):
                    wanted += files.module_files(names, folder)
        with self.explaining_errors():
            path = snapshot_download(self.repo_id, revision=self.revision, allow_patterns=wanted)
        return Path(str(path))

    def _sizes(self, folder: Path) -> dict[str, int]:
        paths = [*folder.iterdir(), *folder.glob("*/*.gguf")]
        paths += [folder / name for name in files.gguf_parts(self.file)] if self.file else []
        return {str(p.relative_to(folder)): p.stat().st_size for p in paths if p.is_file()}

    def _own_folder(self) -> Path | None:
        """The local folder, or a complete snapshot. An adapter's base model may be missing."""
        if self.folder is not None:
            return self.folder
        with suppress(OSError, ValueError, LookupError, LoadError):
            repo = repo_folder_name(repo_id=self.repo_id, repo_type="model")
            cache, revision = Path(constants.HF_HUB_CACHE, repo), self.revision or "main"
            ref = cache / "refs" / revision
            snapshot = cache / "snapshots" / (ref.read_text() if ref.is_file() else revision)
            if self._is_complete(snapshot):
                return snapshot
        return None

    def _is_complete(self, snapshot: Path) -> bool:
        """Whether it can be loaded: a download may have been cut short, or made for another use."""
        names = self._sizes(snapshot)
        weights = self.weight_files(names)
        if weights[0].endswith(".gguf"):  # the repository may have others, which were not fetched
            return weights == self.weight_files(self._listing(snapshot) or names)
        if weights == files.adapter_weights(names):
            return names.keys() >= {*files.side_files(self._listing(snapshot))}
        if "config.json" not in names or names.keys().isdisjoint(files.VOCABULARY_FILES):
            return False
        if index := files.shard_index(weights[0]):
            shards = json.loads((snapshot / index).read_bytes())["weight_map"].values()
            if not names.keys() >= {*shards}:
                return False
        return not self.needs_modules or self._has_modules(snapshot)

    def _has_modules(self, snapshot: Path) -> bool:
        listing = self._listing(snapshot)
        if not (snapshot / files.MODULES_FILE).is_file():
            return bool(listing) and files.MODULES_FILE not in listing
        modules = json.loads((snapshot / files.MODULES_FILE).read_bytes())
        for folder in files.module_folders(modules):
            wanted = files.module_files(listing, folder) if listing else [f"{folder}/config.json"]
            if not all((snapshot / name).is_file() for name in wanted):
                return False
        return True

    def _listing(self, snapshot: Path) -> list[str]:
        """All the repository's files, if the download that made the snapshot recorded them."""
        try:
            return [
                each.path for each in get_cached_repo_tree(self.repo_id, revision=snapshot.name)
            ]
        except errors.CachedRepoTreeNotFoundError:
            return []


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:40]
