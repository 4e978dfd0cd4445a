"""The base class and field types of everything that people type into a config file."""

import difflib
import re
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    model_validator,
)


def _normalise_choice(value: Any) -> Any:
    return re.sub(r"[-.]", "_", value.strip().lower()) if isinstance(value, str) else value


AnyCase = BeforeValidator(_normalise_choice)
"""Lets a choice be typed as `vLLM` or `llama.cpp`."""


def _require_unit(size: ByteSize) -> ByteSize:
    if size < 2**20:  # `memory: 24` means gigabytes to whoever typed it
        raise ValueError(f"{int(size)} bytes is too little; give a unit, as in 24GiB")
    return size


Bytes = Annotated[ByteSize, AfterValidator(_require_unit)]
"""A number of bytes, or text such as `24GB` (powers of ten) or `24 GiB` (powers of two)."""


class Settings(BaseModel):
    """A block of config. It refuses an unknown key and names the nearest valid one."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        refuse_unknown_keys(data, cls.model_fields)
        return data


def refuse_unknown_keys(data: Any, known: Collection[str]) -> None:
    for key in data if isinstance(data, dict) else ():
        if key not in known:
            nearest = difflib.get_close_matches(str(key).lower(), known, 1, 0)
            raise ValueError(f"unknown key '{key}'; the nearest valid key is '{nearest[0]}'")
