from dataclasses import replace

import pytest
import torch
from transformers import AutoModel

from deployments.backends.hf.grouped_attention import avoid_scores
from tests.support.models import cpu_share
from tests.support.tiny_rerankers import save_qwen3


@pytest.mark.parametrize("padding", [0, 3])
@torch.inference_mode()
def test_sdpa_gets_a_kv_head_for_each_query_head(tmp_path, monkeypatch, padding):
    model = AutoModel.from_pretrained(save_qwen3(tmp_path, AutoModel))
    ids = torch.arange(5, 25).view(2, 10)
    mask = torch.arange(10) < torch.tensor([[10], [10 - padding]])
    expected = model(ids, mask).last_hidden_state
    heads, sdpa = set(), torch.nn.functional.scaled_dot_product_attention

    def recording(query, key, *others, **options):
        heads.add((query.shape[1], key.shape[1]))
        return sdpa(query, key, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recording)
    avoid_scores(model, replace(cpu_share(), device="cuda"))
    torch.testing.assert_close(model(ids, mask).last_hidden_state, expected)
    assert heads == {(2, 2)}
