"""A backend with no weights, which repeats the last token of its prompt."""

import torch

from deployments.engine.interfaces import LoadedModel, Runner
from deployments.engine.loop import BatchingEngine
from deployments.files.sources import Source
from deployments.tokenization.hf import HfTokenizer


class Parrot(Runner):
    vocab_size = 50257
    rewinds = True

    def forward(self, chunks):
        last = [token for c in chunks for token in c.tokens[len(c.tokens) - c.num_logits :]]
        ids = torch.tensor(last, dtype=torch.int64)
        return 100.0 * torch.nn.functional.one_hot(ids, self.vocab_size)

    def fork(self, source, target, length):
        pass

    def free(self, slot):
        pass


def load(spec, share):
    tokenizer = HfTokenizer.load(Source.of(spec).fetch())
    return LoadedModel(BatchingEngine(Parrot(), tokenizer, share), tokenizer, Parrot.vocab_size)
