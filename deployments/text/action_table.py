"""An action model's answers: the grammar that admits only valid ones, and their parser.

An answer is a space, then codes joined by `, `. A timed code carries seconds: ` SK, FWD0.11`.
"""

import json
import math
import re

from deployments.protocol.specs import ActionSpec

_USUAL_MAX_TOKENS = 50
_SECONDS = r"/[0-9]\.[0-9]{2}/"
_SECONDS_CHARS = len("0.00")
_ITEM = re.compile(r"([A-Z_]+)\s*([0-9]+\.?[0-9]*|\.[0-9]+)?", re.IGNORECASE | re.ASCII)


class ActionTable:
    def __init__(self, spec: ActionSpec) -> None:
        self._actions = {code.upper(): action for code, action in spec.actions.items()}
        choices = [
            json.dumps(code) + (f" {_SECONDS}" if action.timed else "")
            for code, action in spec.actions.items()
        ]
        more = f' (", " ACTION){{0,{spec.max_actions - 1}}}' if spec.max_actions > 1 else ""
        # One lexeme: llguidance's lexer is greedy, which matters when one code starts another.
        self.grammar = f'start: ANSWER\nANSWER: " " ACTION{more}\nACTION: {" | ".join(choices)}\n'

        longest = max(len(code) + _SECONDS_CHARS * a.timed for code, a in spec.actions.items())
        # At worst each character is a token. The last separator pays for the space and the EOS.
        self.max_tokens = max(_USUAL_MAX_TOKENS, spec.max_actions * (longest + len(", ")))

    def parse(self, text: str) -> dict[str, float | None]:
        """Seconds, or None for an untimed action, by name and in the order written.

        An item that is not exactly a code, with seconds if it is timed, is skipped. An action
        that is repeated keeps its first place and its last duration.
        """
        parsed: dict[str, float | None] = {}
        for item in text.strip().partition("\n")[0].split(","):
            match = _ITEM.fullmatch(item.strip())
            if match is None or (action := self._actions.get(match[1].upper())) is None:
                continue
            if not action.timed:
                parsed[action.name] = None
            elif match[2] and math.isfinite(seconds := float(match[2])):
                parsed[action.name] = seconds
        return parsed
