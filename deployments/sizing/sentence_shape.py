"""What the plan needs of a model's sentence-transformers files. It fetches no weights."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from deployments.errors import LoadError
from deployments.files.names import MODULES_FILE
from deployments.files.sources import Source
from deployments.scoring.pipeline import EmbedPipeline, ScorePipeline
from deployments.scoring.sentence_files import (
    MODEL_FILE,
    TRANSFORMER_FILES,
    SentenceFiles,
    read_section,
)

_TOKENIZER_FILE = "tokenizer_config.json"


@dataclass(frozen=True)
class SentenceShape:
    modules: tuple[str, ...] = ()  # the classes in modules.json
    is_cross_encoder: bool = False
    max_tokens: int | None = None  # the most that an embedder reads of a text
    refusal: str | None = None  # why the modules cannot be run


def read_sentence_shape(source: Source, names: Collection[str]) -> SentenceShape:
    """`names` are the source's files, among them modules.json."""
    for name in names:
        is_module_config = PurePosixPath(name).match("*/config.json")
        if is_module_config or name in (MODEL_FILE, *TRANSFORMER_FILES, _TOKENIZER_FILE):
            source.fetch_file(name)
    files = SentenceFiles.find(source.fetch_file(MODULES_FILE).parent)
    assert files is not None
    try:
        if files.is_cross_encoder:
            ScorePipeline.read(files)
            return SentenceShape(files.kinds, is_cross_encoder=True)
        settings = EmbedPipeline.read(files).transformer
        tokenizer = read_section(files.folder, _TOKENIZER_FILE)
        usual = settings.max_tokens or tokenizer.count("model_max_length")
    except LoadError as error:
        return SentenceShape(files.kinds, files.is_cross_encoder, refusal=str(error))
    longest = usual and max([usual, *settings.max_tokens_by_role.values()])
    return SentenceShape(files.kinds, max_tokens=longest)
