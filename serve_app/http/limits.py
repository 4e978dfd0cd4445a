"""The limits on a request, and the base of every request body. Each is set well above real use."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import to_json

MAX_BODY_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 64
MAX_MESSAGES = 4096
MAX_DOCUMENTS = 10_000
MAX_PROMPTS = 256
MAX_SAMPLES = 128  # `n`
MAX_REPLIES = 1024  # prompts times `n`
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 256
MAX_TOOLS = 128
MAX_SCHEMA_BYTES = 256 * 2**10  # of a schema, a regex, a list of choices, or all tools together
MAX_TOP_LOGPROBS = 20

StopString = Annotated[str, Field(max_length=MAX_STOP_CHARS)]
StopStrings = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)

    deadline_ms: float | None = Field(None, gt=0, le=86_400_000)
    """Give up if the answer is not complete this long after the request arrives."""


def check_schema_size(value: Any) -> Any:
    if (size := len(to_json(value))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"has {size} bytes as JSON, over the limit of {MAX_SCHEMA_BYTES}")
    return value


SchemaSized = AfterValidator(check_schema_size)
