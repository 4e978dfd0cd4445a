"""A byte-level tokenizer that spells any text, and a game's own text in few tokens.

Each fixed phrase is one token, and so are a number's whole part and its two decimals. A sign
belongs to the field's name, so every value of a state is always at the same position.
"""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

START, END = "<|im_start|>", "<|im_end|>"
# The default `prompt_template` of an action model.
PROMPT = (
    f"{START}system\nSumobot assistant.{END}\n"
    f"{START}user\n{{state}}{END}\n{START}assistant\naction:"
)
WHOLE_NUMBERS = [str(number) for number in range(181)]
DECIMALS = {mark: [f"{mark}{number:02}" for number in range(100)] for mark in ".,"}

_TEMPLATE = ["system\nSumobot assistant.", "user\n", "assistant\naction:"]
_FIELDS = [
    "AngleToEnemy=",
    ", AngleToEnemyScore=",
    ", DistanceToEnemyScore=",
    ", NearBorderArenaScore=",
    ", FacingToArena=",
]
_CODES = [" SK", " DS", " FWD", " TL", " TR"]


def build_tokenizer() -> PreTrainedTokenizerFast:
    numbers = WHOLE_NUMBERS[10:]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *numbers]
    ids = {token: index for index, token in enumerate(tokens)}
    splits = [(number[:at], number[at:]) for number in numbers for at in range(1, len(number))]
    tokenizer = Tokenizer(models.BPE(ids, [split for split in splits if split[1] in ids]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END])
    fields = [field + sign for field in _FIELDS for sign in ("", "-")]
    tokenizer.add_tokens([*_TEMPLATE, *fields, *_CODES, *DECIMALS["."], *DECIMALS[","]])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)
