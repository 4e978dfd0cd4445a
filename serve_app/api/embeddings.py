"""OpenAI's `/v1/embeddings`, with vLLM's fields for truncation and NVIDIA's `input_type`."""

from typing import Any, Literal

from fastapi import Request, Response
from pydantic import Field, field_validator

from deployments.protocol import EmbedRequest
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import openai_error
from serve_app.http.generation import TokenLimit
from serve_app.http.limits import Body
from serve_app.http.openapi import OPENAI_ERRORS, example
from serve_app.http.vectors import Texts, base64_text, floats, vectors_response

routes = dialect("Embeddings", openai_error)
routes.responses = OPENAI_ERRORS


class EmbeddingsBody(Body):
    model_config = example(input=["Austen wrote Emma.", "It rains."])

    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)
    """Fewer than the model's own, for a Matryoshka model."""
    input_type: Literal["query", "document", "passage"] | None = None
    """Puts the model's prompt for such a text before it, if the model has one."""
    prompt_name: str | None = None
    """One of the model's prompts."""
    normalize: bool | None = None
    """Null is as the model's files say."""
    truncate_prompt_tokens: TokenLimit | None = None
    """Cut each text to this many tokens; -1 is the model's limit. Null refuses a longer one."""
    truncation_side: Literal["left", "right"] | None = None
    """The end to cut. Null is `right`."""
    # vLLM's and Jina's names for what would change the vectors
    add_special_tokens: Literal[True] = True
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"
    late_chunking: Literal[False] = False

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_token_ids(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            raise ValueError(
                "send text, not token ids: those of another tokenizer would give wrong vectors. "
                "In LangChain, set `check_embedding_ctx_length=False`"
            )
        return value

    def call(self) -> EmbedRequest:
        limit = self.truncate_prompt_tokens
        return EmbedRequest(
            self.input,
            self.prompt_name,
            role="document" if self.input_type == "passage" else self.input_type,
            truncate=(self.truncation_side or "right") if limit else None,
            normalize=self.normalize,
            dimensions=self.dimensions,
            max_tokens=None if limit == -1 else limit,
        )


@routes.post("/v1/embeddings", summary="Turn texts into vectors")
async def embeddings(body: EmbeddingsBody, request: Request) -> Response:
    model = model_for(request, "embedding", name=body.model)
    vectors = await model.embed(body.call(), body.deadline_ms)
    write = base64_text if body.encoding_format == "base64" else floats
    data = [
        {"object": "embedding", "index": index, "embedding": write(vector)}
        | ({"truncated": True} if vector.truncated else {})
        for index, vector in enumerate(vectors)
    ]
    tokens = sum(vector.tokens for vector in vectors)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return await vectors_response(
        {"object": "list", "data": data, "model": model.name, "usage": usage}
    )
