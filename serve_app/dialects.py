"""The dialects that the ingress mounts."""

from serve_app.api import (
    action,
    audio,
    batches,
    chat,
    cohere,
    console,
    docs,
    embeddings,
    gpt,
    messages,
    metrics,
    openai,
    rerank,
    responses,
    status,
    tei,
    tokens,
    usage,
    vllm_classify,
    vllm_score,
)

AT_ROOT = (
    *status.ROUTERS,
    *batches.ROUTERS,
    console.routes,
    docs.routes,
    metrics.routes,  # before the native GPT's, which has the same path
    usage.routes,
    *(
        module.routes
        for module in (openai, responses, messages, embeddings, audio, tokens, cohere, vllm_score)
    ),
)
"""Those that name the model in the body, or need none."""

PER_MODEL = tuple(module.routes for module in (chat, rerank, tei, vllm_classify, action, gpt))
"""At the root for the default model of their kind, and under `/models/{name}` for any."""
