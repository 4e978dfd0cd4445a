"""Finds a model's files: a local path, the hub's cache, or a download, in that order.

A model whose files are cached never causes a request to the hub. To move to a newer commit, set
`revision`.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import ModelInfo, errors, hf_hub_download

from deployments.errors import LoadError
from deployments.files import hub, in_use
from deployments.files import names as files
from deployments.files.adapters import linked_folder
from deployments.files.downloads import Progress, download_large
from deployments.protocol.specs import BaseSpec, EmbeddingSpec

NANOGPT_TOKENIZER = "openai-community/gpt2"
_BUILTIN, _BUNDLED = "builtin:", Path(__file__).parents[1] / "bundled"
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
    runs_code: bool = False  # its Python files are part of the model
    base_commit: str | None = None  # for an adapter, in place of the revision that it names

    @classmethod
    def of(cls, spec: BaseSpec) -> "Source":
        common = cls(
            local_files_only=spec.local_files_only,
            needs_modules=isinstance(spec, EmbeddingSpec),
            runs_code=spec.trust_remote_code,
            base_commit=spec.base_commit,
        )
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
        return replace(common, revision=spec.revision).at_hub_id(spec.source)

    def at_hub_id(self, text: str) -> "Source":
        """With the repository, and perhaps the file or GGUF type, that `text` names."""
        match = _HUB_ID.fullmatch(_HUB_HOST.sub("", text))
        if match is None or match[1].endswith(files.WEIGHT_SUFFIXES):
            raise LoadError(
                f"{Path(text).expanduser()} does not exist on this machine. On a cluster, a local "
                "path must exist on every node: mount it, or use a hub id"
            )
        if (match[2] or "").endswith(files.WEIGHT_SUFFIXES):
            return replace(self, repo_id=match[1], file=match[2])
        return replace(self, repo_id=match[1], gguf_type=match[2])

    def on_disk(self) -> Path | None:
        """The folder, if everything needed to load the model is there already."""
        folder = self._own_folder()
        with suppress(LoadError):  # whoever reads the model reports it
            if folder and (base := self.base(self._sizes(folder))) and not base.on_disk():
                return None
        return folder

    def is_cached(self) -> bool:
        """Whether its own files are on the disk: of an adapter, perhaps not its base model's."""
        return self._own_folder() is not None

    def list_files(self) -> dict[str, int]:
        """The size in bytes of each file, by name. Downloads nothing."""
        if folder := self._own_folder():
            return self._sizes(folder)
        return _hub_sizes(self._hub_info())

    def weight_files(self, names: Collection[str]) -> list[str]:
        """Which of `names` hold the weights."""
        if self.gguf_type:
            weights = files.gguf_models(names, self.gguf_type)
            if not weights:
                others = ", ".join(files.gguf_models(names)) or "none at all"
                raise LoadError(
                    f"{self} has no GGUF file of type {self.gguf_type}; it has {others}"
                )
        elif not (weights := [self.file] if self.file else files.pick_weights(names)):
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
            source=name,
            revision=self.base_commit or config.get("revision"),
            local_files_only=self.local_files_only,
            trust_remote_code=self.runs_code,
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

    def local_files(self) -> dict[str, Path]:
        """The files of a local model that change its results, by name. None of a hub model's."""
        if self.folder is None:
            return {}
        names = self._sizes(self.folder)
        return {name: self.folder / name for name in sorted(self._needed(names, self.folder))}

    def commit(self) -> str | None:
        """The commit that a hub model's revision means now."""
        if self.folder:
            return None
        if folder := self._own_folder():
            return folder.name
        commit = str(self._hub_info().sha)
        hub.remember_commit(self.repo_id, self.revision, commit)
        return commit

    def identity(self) -> str:
        """Changes when the model does: the hub's commit, or a digest of sizes and times."""
        stats = {name: path.stat() for name, path in self.local_files().items()}
        own = self.commit() or _digest({n: (s.st_size, s.st_mtime_ns) for n, s in stats.items()})
        return _digest([own, base.identity()]) if (base := self.base(self.list_files())) else own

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

    def missing_files(self) -> dict[str, int]:
        """The size in bytes of each file that `fetch_own` would download."""
        return {} if self.is_cached() else self._missing(self._hub_info())

    def download(self, progress: Progress | None = None) -> Path:
        """What its revision means on the hub now. With `progress`, large files can be resumed."""
        info = self._hub_info()
        commit, missing = str(info.sha), self._missing(info)
        with suppress(OSError):  # the download names the cause
            hub.repo_cache(self.repo_id).mkdir(parents=True, exist_ok=True)
        self.hold()
        with self.explaining_errors():
            if progress:
                download_large(self.repo_id, commit, missing, progress)
            folder = hub.download(self.repo_id, commit, [*missing])
        hub.remember_commit(self.repo_id, self.revision, commit)
        return folder

    def hold(self) -> None:
        """Keep `fleetserve cache` from removing its download while this process lives."""
        if self.repo_id:
            with suppress(errors.HFValidationError):
                in_use.hold(hub.repo_cache(self.repo_id))

    def fetch_own(self, progress: Progress | None = None) -> Path:
        """Its own folder: of an adapter, without the base model."""
        self.hold()
        return self._own_folder() or self.download(progress)

    def fetch(self, progress: Progress | None = None) -> Path:
        """The folder with the weights, config and tokenizer. A named `file` lies within it.

        For an adapter, it is the folder that `adapters` describes.
        """
        folder = self.fetch_own(progress)
        if base := self.base(self._sizes(folder)):
            base_folder = base.fetch(progress)
            key = _digest([str(folder), str(base_folder), self.identity()])
            return linked_folder(folder, base_folder, key)
        return folder

    def explaining_errors(self) -> AbstractContextManager[None]:
        """Turn the hub client's errors into a LoadError with the remedy."""
        return hub.explaining_errors(self.repo_id, self.revision)

    def __str__(self) -> str:
        return str(self.folder or self.repo_id)

    def _hub_info(self) -> ModelInfo:
        with self.explaining_errors():
            if self.local_files_only:
                raise errors.OfflineModeIsEnabled
            return hub.repo_info(self.repo_id, self.revision)

    def _missing(self, info: ModelInfo) -> dict[str, int]:
        sizes, commit = _hub_sizes(info), str(info.sha)
        snapshot, names = hub.cached_snapshot(self.repo_id, commit), self.weight_files(sizes)
        if not names[0].endswith(".gguf"):
            with self.explaining_errors():
                for listing in sizes.keys() & {files.shard_index(names[0]), files.MODULES_FILE}:
                    hf_hub_download(self.repo_id, listing, revision=commit)
            names = self._needed(sizes, snapshot) + files.side_files(sizes)
        return {name: sizes[name] for name in names if not (snapshot / name).is_file()}

    def _needed(self, names: Collection[str], folder: Path) -> list[str]:
        """Which of `names` change the results. `folder` has its indexes and modules.json."""
        needed = self.weight_files(names)
        if needed[0].endswith(".gguf"):  # which holds its own config and tokenizer
            return needed
        if (index := files.shard_index(needed[0])) and index in names:
            shards = {*Source(folder).read_json(index).get("weight_map", {}).values()}
            needed += [index, *sorted(shards.intersection(names))]
        needed += files.onnx_data_files(names, needed[0])
        needed += files.settings_files(names, self.runs_code)
        if files.MODULES_FILE in names:
            for module in files.module_folders(Source(folder).read_json(files.MODULES_FILE, list)):
                needed += files.module_files(names, module)
        return [*dict.fromkeys(needed)]

    def _sizes(self, folder: Path) -> dict[str, int]:
        subfolders = [files.TEMPLATES_FOLDER]
        if (folder / files.MODULES_FILE).is_file():
            with suppress(ValueError, TypeError):  # whoever reads the model reports it
                modules = json.loads((folder / files.MODULES_FILE).read_bytes())
                subfolders += files.module_folders(modules)
        if self.file:
            subfolders.append(str(Path(self.file).parent))
        paths = [*folder.iterdir(), *folder.glob("*/*.gguf")]
        paths += [path for name in subfolders for path in (folder / name).glob("*")]
        return {os.path.relpath(p, folder): p.stat().st_size for p in paths if p.is_file()}

    def _own_folder(self) -> Path | None:
        """The local folder, or a complete snapshot. An adapter's base model may be missing."""
        if self.folder is not None:
            return self.folder
        with suppress(OSError, ValueError, LookupError, LoadError):
            if self._is_complete(snapshot := hub.cached_snapshot(self.repo_id, self.revision)):
                return snapshot
        return None

    def _is_complete(self, snapshot: Path) -> bool:
        """Whether it can be loaded: a download may have been cut short, or made for another use."""
        names = self._sizes(snapshot)
        weights, listing = self.weight_files(names), hub.cached_listing(self.repo_id, snapshot.name)
        if weights[0].endswith(".gguf"):  # the repository may have others, which were not fetched
            return weights == self.weight_files(listing or names)
        if index := files.shard_index(weights[0]):
            shards = json.loads((snapshot / index).read_bytes())["weight_map"].values()
            if not all((snapshot / name).is_file() for name in {*shards}):
                return False
        if listing:  # of its weights, any one format will do
            others = {n for n in listing if "/" not in n and n.endswith(files.WEIGHT_SUFFIXES)}
            return names.keys() >= {*self._needed({*listing} - others | {*weights}, snapshot)}
        if weights == files.adapter_weights(names):
            return True
        if "config.json" not in names or names.keys().isdisjoint(files.VOCABULARY_FILES):
            return False
        if not self.needs_modules:
            return True
        modules = Source(snapshot).read_json(files.MODULES_FILE, list)
        return all(f"{each}/config.json" in names for each in files.module_folders(modules, False))


def nanogpt_tokenizer(local_files_only: bool) -> Path:
    """The folder of GPT-2's tokenizer, which a nanoGPT checkpoint is saved without."""
    gpt2 = Source(repo_id=NANOGPT_TOKENIZER, local_files_only=local_files_only)
    gpt2.fetch_file("config.json")  # names the tokenizer's class
    return gpt2.fetch_file("tokenizer.json").parent


def _hub_sizes(info: ModelInfo) -> dict[str, int]:
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:40]
