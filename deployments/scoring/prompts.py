"""Which prompt goes before a text: the config's, the files', or that of a known model's card."""

import re
from collections.abc import Mapping, Sequence

from deployments.errors import InvalidRequest
from deployments.protocol.messages import EmbedRequest, TextRole

_NAMES_FOR: dict[TextRole, tuple[str, ...]] = {
    "query": ("query", "search_query"),
    "document": ("document", "passage", "corpus", "search_document"),
    "classification": ("classification", "Classification"),
    "clustering": ("clustering", "Clustering"),
}

_E5 = dict.fromkeys(_NAMES_FOR, "query: ") | {"document": "passage: "}
_NOMIC = {
    "query": "search_query: ",
    "document": "search_document: ",
    "classification": "classification: ",
    "clustering": "clustering: ",
}
_BGE = {"query": "Represent this sentence for searching relevant passages: "}
_BGE_CHINESE = {"query": "为这个句子生成表示以用于检索相关文章："}
_BY_TASK = ""  # the user writes an instruction for the task at hand

# Models that need prompts which their files may not list, by name. The first match counts.
_KNOWN: dict[str, Mapping[str, str]] = {
    r"e5-(large|mistral-7b)-instruct|qwen3-embedding|gte-qwen[\d.]+": {"query": _BY_TASK},
    r"instructor-(base|large|xl)|embeddinggemma": dict.fromkeys(_NAMES_FOR, _BY_TASK),
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?": _E5,
    r"bge-(small|base|large)-en(-v1\.5)?|mxbai-embed-large-v1": _BGE,
    r"bge-(small|base|large)-zh(-v1\.5)?": _BGE_CHINESE,
    r"nomic-embed-text-v(1|1\.5|2-moe)|modernbert-embed-(base|large)": _NOMIC,
}


class Prompts:
    def __init__(
        self,
        in_files: Mapping[str, str],
        in_config: Mapping[str, str] | None,
        default_name: str | None,
        name: str,
        origins: Sequence[str] = (),
    ) -> None:
        """`name` is the model's own, and `origins` are those of models that it was made from."""
        needs_none = in_config is not None and not in_config
        card = {} if needs_none or any(in_files.values()) else _from_card(name, origins)
        self._users_may_write = {*card.values()} - {*(in_config or {}).values()}
        self.by_name = {**in_files, **{k: v for k, v in card.items() if v}, **(in_config or {})}
        # A file lists an empty prompt for each role that has none. In the config, one is meant.
        layers = in_config or {}, {name: text for name, text in self.by_name.items() if text}
        self._by_role = {
            role: found[0]
            for role, names in _NAMES_FOR.items()
            if (found := [layer[name] for layer in layers for name in names if name in layer])
        }
        self._missing = card.keys() - self._by_role.keys()
        self._default = self.by_name.get(default_name or "", "")

    def choose(self, request: EmbedRequest) -> str:
        name, role = request.prompt_name, request.role
        if (role if name is None else name) in self._missing:
            raise InvalidRequest(
                f"models of this family need a {name or role} prompt, and this one's files give "
                "none. Set `prompts` in its config, as its model card says, or `prompts: {}` if it "
                "needs none",
                "input_type" if name is None else "prompt_name",
            )
        if name is None:
            fallback = "" if role in ("query", "document") else self._default
            return self._by_role.get(role, fallback) if role else fallback
        if name not in self.by_name:
            names = ", ".join(self.by_name)
            known = f"its prompts are: {names}" if names else "it has none"
            message = f"the model has no prompt '{name[:100]}'; {known}"
            raise InvalidRequest(f"{message}. `prompts` in its config adds one", "prompt_name")
        return self.by_name[name]

    def without_prompt(self, text: str, prompt: str) -> str:
        """A model card tells users to write the prompt themselves, so a text may have it."""
        return text.removeprefix(prompt) if prompt in self._users_may_write else text


def _from_card(name: str, origins: Sequence[str]) -> Mapping[str, str]:
    """The prompts by role. One is empty where the model needs a prompt that is not known."""
    for pattern, prompts in _KNOWN.items():
        if re.fullmatch(pattern, name, re.IGNORECASE):
            return prompts
        # A model that was tuned from it may have been trained with other prompts, or with none.
        within = re.compile(rf"(?<![a-z\d])({pattern})(?![a-z\d])", re.IGNORECASE)
        if any(map(within.search, (name, *origins))):
            return dict.fromkeys(prompts, "")
    return {}
