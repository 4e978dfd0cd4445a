"""OpenAI's `/v1/embeddings`, with the fields that vLLM, NVIDIA, Jina and Voyage add to it."""

from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import AliasChoices, Field, field_validator

from deployments.protocol.messages import EmbedRequest, TextRole
from deployments.protocol.settings import AnyCase
from serve_app.http.dialect import dialect, model_for
from serve_app.http.errors import openai_error
from serve_app.http.generation import TokenLimit
from serve_app.http.limits import Body
from serve_app.http.openapi import OPENAI_ERRORS, example
from serve_app.http.vectors import CUT_ENDS, Texts, base64_text, floats, vectors_response

routes = dialect("Embeddings", openai_error)
routes.responses = OPENAI_ERRORS

_ROLES: dict[str | None, TextRole] = {
    **dict.fromkeys(("query", "retrieval.query"), "query"),
    **dict.fromkeys(("document", "passage", "retrieval.passage"), "document"),
    "classification": "classification",
    "separation": "clustering",
}


class EmbeddingsBody(Body):
    model_config = example(input=["Austen wrote Emma.", "It rains."])

    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("dimensions", "output_dimension")
    )
    """Fewer than the model's own, for a Matryoshka model. Also taken as `output_dimension`."""
    input_type: Literal["query", "document", "passage"] | None = None
    """Puts the model's prompt for such a text before it, if the model has one."""
    task: str | None = None
    """The same, by Jina's names: `retrieval.query`, `retrieval.passage` and others."""
    prompt_name: str | None = None
    """One of the model's prompts."""
    normalize: bool | None = Field(
        None, validation_alias=AliasChoices("normalize", "normalized", "use_activation")
    )
    """Null is as the model's files say. Also taken as `normalized` or `use_activation`."""
    truncate_prompt_tokens: TokenLimit | None = None
    """Cut each text to this many tokens; -1 is the model's limit. Null refuses a longer one."""
    truncation_side: Literal["left", "right"] | None = None
    """The end to cut. Null is as the model's files say, which is usually `right`."""
    truncate: Annotated[bool | Literal["none", "start", "end"] | None, AnyCase] = Field(
        None, validation_alias=AliasChoices("truncate", "truncation")
    )
    """Whether to cut a text at the model's limit, or at which end. Also taken as `truncation`."""
    # Other servers' names for what would change the vectors
    add_special_tokens: Literal[True] = True
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"
    late_chunking: Literal[False] = False
    return_multivector: Literal[False] | None = None
    output_dtype: Literal["float"] | None = None
    embedding_type: Literal["float"] | None = None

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
        cuts = limit or self.truncate not in (None, False, "none")
        side = self.truncation_side or CUT_ENDS.get(self.truncate)
        return EmbedRequest(
            self.input,
            self.prompt_name,
            role=_ROLES.get(self.input_type or self.task),
            truncate=(side or "auto") if cuts else None,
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
