"""Finds a model's files: a local path, the hub's cache, or a download, in that order.

A model whose files are cached never causes a request to the hub. To move to a newer commit, set
`revision`.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import (
    HfApi,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

from deployments.errors import LoadError
from deployments.specs import BaseSpec

_BUILTIN, _BUNDLED = "builtin:", Path(__file__).with_name("bundled")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:[/:](.+))?")
_WEIGHT_SUFFIXES = (".gguf", ".onnx", ".safetensors", ".bin", ".pt")
_SIDE_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
# A repository often has the same weights in several formats. The first that matches is used.
_WEIGHT_FORMATS = (
    "model*.safetensors",
    "*.safetensors",
    "pytorch_model*.bin",
    "best_model.pt",
    "model.pt",
    "ckpt.pt",
    "*.onnx",
    "*.gguf",
)


def pick_weights(names: Collection[str]) -> list[str]:
    """The weight files to load from among a folder's file names."""
    for pattern in _WEIGHT_FORMATS:
        if found := sorted(name for name in names if "/" not in name and fnmatch(name, pattern)):
            return found
    return []


def _gguf_parts(name: str) -> list[str]:
    """All the files of a GGUF model that may be split, given the first."""
    split = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", name)
    if split is None:
        return [name]
    return [f"{split[1]}-{part + 1:05}-of-{split[2]}.gguf" for part in range(int(split[2]))]


@dataclass(frozen=True)
class Source:
    """A local folder or a hub repository, and perhaps one weight file within it."""

    folder: Path | None = None
    repo_id: str = ""
    file: str | None = None
    revision: str | None = None
    local_files_only: bool = False

    @classmethod
    def of(cls, spec: BaseSpec) -> "Source":
        path = Path(spec.source).expanduser()
        if spec.source.startswith(_BUILTIN):
            path = _BUNDLED / f"{spec.source.removeprefix(_BUILTIN)}.gguf"
            if not path.is_file():
                known = ", ".join(_BUILTIN + each.stem for each in _BUNDLED.glob("*.gguf"))
                raise LoadError(f"there is no {spec.source}; the built-in models are: {known}")
        if path.is_dir():
            return cls(folder=path.absolute())
        if path.is_file():
            return cls(folder=path.absolute().parent, file=path.name)
        match = _HUB_ID.fullmatch(spec.source)
        if match is None or match[1].endswith(_WEIGHT_SUFFIXES):
            raise LoadError(
                f"{path} does not exist on this machine. On a cluster, a local path must exist on "
                "every node: mount it, or use a hub id"
            )
        return cls(None, match[1], match[2], spec.revision, spec.local_files_only)

    def on_disk(self) -> Path | None:
        """The folder, if everything needed to load the model is there already."""
        if self.folder is not None:
            return self.folder
        with suppress(OSError, errors.HFValidationError):
            first = self._download(self.file or "config.json", cached_only=True)
            folder = first.parents[(self.file or "").count("/")]
            if self._is_complete(folder):
                return folder
        return None

    def list_files(self) -> dict[str, int]:
        """The size in bytes of each file, by name. Downloads nothing."""
        if folder := self.on_disk():
            paths = [*folder.iterdir(), *([folder / self.file] if self.file else [])]
            return {str(p.relative_to(folder)): p.stat().st_size for p in paths if p.is_file()}
        with self.explaining_errors():
            if self.local_files_only:
                raise errors.OfflineModeIsEnabled
            info = HfApi().model_info(self.repo_id, revision=self.revision, files_metadata=True)
        return {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def weight_files(self, names: Collection[str]) -> list[str]:
        """Which of `names` hold the weights."""
        weights = [self.file] if self.file else pick_weights(names)
        if not weights or weights[0] not in names:
            raise LoadError(f"{self} has no {self.file or 'weight file'}")
        if len(weights) > 1 and weights[0].endswith((".gguf", ".onnx")):
            raise LoadError(f"{self} has several models; add one to `source`: {', '.join(weights)}")
        return weights

    def public_name(self, written: str) -> str:
        """What clients see of a `source` that was written so: no directory of the server."""
        return Path(self.file or self.folder).name if self.folder else written

    def fetch_file(self, name: str) -> Path:
        """One file, such as config.json."""
        if folder := self.on_disk():
            if not (folder / name).is_file():
                raise LoadError(f"{self} has no {name}")
            return folder / name
        with self.explaining_errors():
            return self._download(name, cached_only=self.local_files_only)

    def fetch(self) -> Path:
        """The folder with the weights, config and tokenizer. A named `file` lies within it."""
        if folder := self.on_disk():
            return folder
        names = self.list_files()
        wanted = self.weight_files(names)
        if wanted[0].endswith(".gguf"):
            wanted = _gguf_parts(wanted[0])
        else:
            wanted += [n for n in names if n.startswith(f"{wanted[0]}_data")]  # ONNX's large form
            wanted += [n for n in names if "/" not in n and any(fnmatch(n, p) for p in _SIDE_FILES)]
        with self.explaining_errors():
            path = snapshot_download(self.repo_id, revision=self.revision, allow_patterns=wanted)
        return Path(str(path))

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

    def _download(self, name: str, cached_only: bool) -> Path:
        if not cached_only:
            return Path(hf_hub_download(self.repo_id, name, revision=self.revision))
        # Not with `local_files_only`: even then, the hub's client looks up its user agent online.
        path = try_to_load_from_cache(self.repo_id, name, revision=self.revision)
        if not isinstance(path, str):
            raise errors.LocalEntryNotFoundError(name)
        return Path(path)

    def _is_complete(self, folder: Path) -> bool:
        """Whether a cached snapshot can be loaded: a download may have been cut short."""
        if self.file and self.file.endswith(".gguf"):
            return all((folder / part).exists() for part in _gguf_parts(self.file))
        names = {path.name for path in folder.iterdir() if path.exists()}
        weights = [self.file] if self.file else pick_weights(names)
        if not weights or names.isdisjoint(_TOKENIZER_FILES):
            return False
        if "-of-" not in weights[0]:
            return True
        index = folder / re.sub(r"-\d+-of-\d+(\.\w+)$", r"\1.index.json", weights[0])
        return names.issuperset(json.loads(index.read_text())["weight_map"].values())
