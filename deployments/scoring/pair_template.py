"""A reranker's own chat template, which sentence-transformers puts each pair through."""

from typing import Any

from jinja2 import TemplateError

from deployments.scoring.pipeline import ScorePipeline

QUERY, DOCUMENT = "QUERYPROBE", "DOCUMENTPROBE"


def render_probe(tokenizer: Any, pipeline: ScorePipeline) -> str | None:
    """The prompt for QUERY and DOCUMENT. None unless the files have a template for pairs."""
    settings = pipeline.transformer
    if settings.template_arguments is None or not tokenizer.chat_template:
        return None
    turns = {"system": pipeline.default_prompt, "query": QUERY, "document": DOCUMENT}
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if settings.has_parts else text}
        for role, text in turns.items()
        if text
    ]
    try:
        prompt: str = tokenizer.apply_chat_template(
            messages, **{**settings.template_arguments, "tokenize": False}
        )
    except TemplateError:  # a chat model's template, which knows no such roles
        return None
    return prompt if QUERY in prompt and DOCUMENT in prompt else None
