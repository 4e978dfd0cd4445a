"""Reply formats: the ways in which models write reasoning and tool calls.

Plain Python, since the ingress parses replies with them. Most formats are read from a template
(see `recognition`). Those here are the ones that no rendering shows in full.
"""

from deployments.protocol.messages import Opening
from deployments.text.formats.base import ReplyFormat
from deployments.text.formats.harmony import Harmony
from deployments.text.formats.json_calls import Generic, Granite, Hermes
from deployments.text.formats.lfm2 import Lfm2
from deployments.text.formats.named_calls import Functionary

GENERIC = Generic()
ADDRESSED = (Harmony(), Functionary())  # a reply is several messages, each with a recipient
TAUGHT = (Hermes(), Lfm2(), Granite())  # their templates may render no calls
_BY_NAME = {each.name: each for each in (GENERIC, *ADDRESSED, *TAUGHT)}


def format_of(opening: Opening) -> ReplyFormat:
    given = opening.tool_format
    return given if isinstance(given, ReplyFormat) else _BY_NAME[str(given or GENERIC.name)]
