"""A reranker's family. The plan and the loaders both ask here, so they cannot disagree."""

import re

from deployments.protocol.specs import RerankerFamily, RerankerSpec

# A decoder's tokenizer puts nothing between two texts, so it would get a pair glued together.
_DECODERS = re.compile(
    r"bloom|cohere|deepseek|exaone|falcon|gemma|glm|gpt|granite|internlm|jamba|lfm|llama|minicpm"
    r"|ministral|mistral|mixtral|mpt|nemotron|olmo|opt|phi|qwen|smollm|stablelm|starcoder"
)


def is_classifier(architecture: str) -> bool:
    """Whether the weights end in a scoring head, and not in a language model's."""
    return architecture.endswith("ForSequenceClassification")


def family_of(spec: RerankerSpec, model_type: str) -> RerankerFamily:
    if spec.family != "auto":
        return spec.family
    if model_type == "t5gemma2":
        return "kalm"
    # Qwen3 rerankers need their template even once converted to a classifier.
    return "qwen3" if model_type.startswith("qwen3") else "cross_encoder"


def family_refusal(
    spec: RerankerSpec, model_type: str, architecture: str, dtype: str
) -> str | None:
    """Why this checkpoint cannot be served as that family, if so."""
    family = family_of(spec, model_type)
    if (family == "kalm") != (model_type == "t5gemma2"):
        return f"{spec.source} is a {model_type} model, not {family}"
    if spec.family == "auto" and family == "cross_encoder" and not is_classifier(architecture):
        return (
            f"{spec.source} ({model_type}) is not a cross-encoder, a Qwen3 reranker or KaLM. "
            "If it answers Qwen3's yes/no prompt, set `family: qwen3`"
        )
    if spec.family == "auto" and family == "cross_encoder" and _DECODERS.match(model_type):
        return prompt_refusal(spec)
    if family == "kalm" and dtype == "float16":
        return "KaLM overflows in float16. Set dtype to bfloat16 or float32"
    return None


def prompt_refusal(spec: RerankerSpec) -> str:
    return (
        f"{spec.source} has no separator between a query and a document, so it needs a prompt, "
        "and its own is not known. If it answers Qwen3's yes/no prompt, set `family: qwen3`. If "
        "it was trained on the two texts joined, set `family: cross_encoder`"
    )
