"""The limits on a request, and the base of every request body. Each is set well above real use."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import to_json

MAX_BODY_BYTES = 16 * 2**20  # without its images
MAX_IMAGES_BYTES = 128 * 2**20  # a request's files together, well within a replica's gRPC message
MAX_IMAGE_BODY_BYTES = MAX_BODY_BYTES + MAX_IMAGES_BYTES * 11 // 8  # base64, with line breaks
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 2**16  # arrays and objects
MAX_JSON_VALUES = 2**21
MAX_MESSAGES = 4096
MAX_DOCUMENTS = 10_000
MAX_PROMPTS = 256
MAX_SAMPLES = 128  # `n`
MAX_REPLIES = 1024  # prompts times `n`
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 256
MAX_TOOLS = 512
MAX_TOOLS_BYTES = 2**20  # all tools together
MAX_SCHEMA_BYTES = 256 * 2**10  # of a schema, a regex or a list of choices
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIAS = 1024  # entries

StopString = Annotated[str, Field(max_length=MAX_STOP_CHARS)]
StopStrings = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)

    deadline_ms: float | None = Field(None, gt=0, le=86_400_000)
    """Give up if the answer is not complete this long after the request arrives."""


class ImageBody(Body):
    """A body that may hold images, which do not count toward `MAX_BODY_BYTES`."""


def check_schema_size(value: Any) -> Any:
    return _check_size(value, MAX_SCHEMA_BYTES)


def _check_size(value: Any, limit_bytes: int) -> Any:
    if (size := len(to_json(value))) > limit_bytes:
        raise ValueError(f"has {size} bytes as JSON, over the limit of {limit_bytes}")
    return value


SchemaSized = AfterValidator(check_schema_size)
ToolsSized = AfterValidator(lambda tools: _check_size(tools, MAX_TOOLS_BYTES))
