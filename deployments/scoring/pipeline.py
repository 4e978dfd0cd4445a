"""What a model's sentence-transformers modules compute, for an embedder and for a reranker.

What they describe and Fleetserve cannot compute is refused, since the results would be wrong.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from deployments.scoring.sentence_files import POOLING_FLAGS, Module, Section, SentenceFiles
from deployments.scoring.transformer_settings import TransformerSettings

_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize")
# These give the margin or its sigmoid, and a request may ask for either.
_SCORE_ACTIVATIONS = ("Identity", "Sigmoid", "Softmax")


@dataclass(frozen=True)
class EmbedPipeline:
    pooling: tuple[str, ...]
    transformer: TransformerSettings = field(default_factory=TransformerSettings)
    include_prompt: bool = True  # whether a prompt's tokens are pooled too
    layers: tuple[Module, ...] = ()  # after the pooling, without a last Normalize
    normalize: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None

    @classmethod
    def read(cls, files: SentenceFiles) -> "EmbedPipeline":
        modules = files.modules()
        kinds = [module.kind for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_AFTER_POOLING):
            served = f"a Transformer, a Pooling, and then any of {', '.join(_AFTER_POOLING)}"
            raise files.other_modules(served)
        files.model.require("model_type", "SentenceTransformer")
        transformer, pooling, *layers = modules
        settings = TransformerSettings.read(transformer.config, "feature-extraction")
        if settings.template_arguments is not None:
            raise transformer.config.section("modality_config").refusal(
                "message",
                "It puts texts through a chat template. If the model was trained on plain texts, "
                "remove it from a copy",
            )
        for layer in layers:
            layer.config.require("module_input_name", "sentence_embedding")
            layer.config.require("module_output_name", "sentence_embedding")
        normalize = kinds[-1] == "Normalize"
        return cls(
            pooling=_pooling_modes(pooling.config),
            transformer=settings,
            include_prompt=bool(pooling.config.values.get("include_prompt", True)),
            layers=tuple(layers[:-1] if normalize else layers),
            normalize=normalize,
            prompts=files.prompts(),
            default_prompt_name=files.default_prompt_name(("query", "document")),
            truncate_dim=files.model.count("truncate_dim"),
        )


@dataclass(frozen=True)
class ScorePipeline:
    transformer: TransformerSettings = field(default_factory=TransformerSettings)
    takes_prompts: bool = False
    default_prompt: str = ""
    answer_ids: tuple[int, int] | None = None  # the tokens for no and yes

    @classmethod
    def read(cls, files: SentenceFiles) -> "ScorePipeline":
        modules = files.modules()
        kinds = [module.kind for module in modules]
        if kinds not in (["Transformer"], ["Transformer", "LogitScore"]):
            raise files.other_modules("a Transformer, alone or with a LogitScore")
        check_activation(files.model, "activation_fn")
        transformer, *logit_score = modules
        tasks = ("text-generation", "any-to-any") if logit_score else ("sequence-classification",)
        prompts = files.prompts()
        return cls(
            transformer=TransformerSettings.read(transformer.config, *tasks),
            takes_prompts=any(prompts.values()),
            default_prompt=prompts.get(files.default_prompt_name() or "", ""),
            answer_ids=_answer_ids(logit_score[0].config) if logit_score else None,
        )


def check_activation(config: Section, key: str) -> None:
    if config.get(key, str, "Identity").rpartition(".")[2] not in _SCORE_ACTIVATIONS:
        raise config.refusal(key, "To get the sigmoid of its output, remove it from a copy")


def _answer_ids(config: Section) -> tuple[int, int]:
    config.require("module_input_name", "causal_logits")
    for key in ("false_token_id", "true_token_id"):
        if config.get(key, int, -1) < 0:
            raise config.refusal(key, "Use a model that weighs one token against another")
    return config.values["false_token_id"], config.values["true_token_id"]


def _pooling_modes(config: Section) -> tuple[str, ...]:
    flagged = [mode for flag, mode in POOLING_FLAGS.items() if config.values.get(flag)]
    named = config.get("pooling_mode", (str, list)) or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if any(mode not in POOLING_FLAGS.values() for mode in modes):
        raise config.refusal("pooling_mode", f"Use any of {', '.join(POOLING_FLAGS.values())}")
    return modes
