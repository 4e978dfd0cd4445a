"""Reply formats: the ways in which models write reasoning and tool calls, one object each.

Plain Python, since the ingress parses replies with them.
"""

from deployments.protocol import Opening
from deployments.text.formats.base import ReplyFormat
from deployments.text.formats.gemma import Gemma4
from deployments.text.formats.harmony import Harmony
from deployments.text.formats.json_calls import Generic, Granite, Hermes, Llama3
from deployments.text.formats.lfm2 import Lfm2
from deployments.text.formats.mistral import Mistral, MistralArgs
from deployments.text.formats.named_calls import DeepSeekV3, DeepSeekV31, Functionary, Kimi
from deployments.text.formats.tagged import DeepSeekV32, Glm, QwenXml

GENERIC = Generic()
NATIVE: tuple[ReplyFormat, ...] = (
    *(Hermes(), QwenXml(), Glm(), Harmony(), Gemma4(), Lfm2(), Kimi(), Llama3(), Granite()),
    *(DeepSeekV3(), DeepSeekV31(), DeepSeekV32(), Mistral(), MistralArgs(), Functionary()),
)
FORMATS = {each.name: each for each in (*NATIVE, GENERIC)}


def format_of(opening: Opening) -> ReplyFormat:
    given = opening.tool_format
    return given if isinstance(given, ReplyFormat) else FORMATS[str(given or GENERIC.name)]
