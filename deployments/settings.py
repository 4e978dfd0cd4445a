"""The base class and field types of everything that people type into a config file."""

import difflib
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator


def _normalise_choice(value: Any) -> Any:
    return re.sub(r"[-.]", "_", value.strip().lower()) if isinstance(value, str) else value


AnyCase = BeforeValidator(_normalise_choice)
"""Lets a choice be typed as `vLLM` or `llama.cpp`."""

Bytes = Annotated[ByteSize, Field(gt=0)]
"""A number of bytes, or text such as `24GB` (powers of ten) or `24 GiB` (powers of two)."""


class Settings(BaseModel):
    """A block of config. It refuses an unknown key and names the nearest valid one."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key).lower(), cls.model_fields, 1, 0)
                raise ValueError(f"unknown key '{key}'; the nearest valid key is '{nearest[0]}'")
        return data
