import pytest


@pytest.fixture(params=["chat", "action"], ids=["transformers", "llama_cpp"])
def model(request):
    """The name of SmolLM2-135M on each backend of the shared fleet."""
    return request.param


@pytest.fixture
def ask(fleet, model):
    """A greedy chat completion of a few tokens, through the SDK."""

    def ask(content="Hi", **options):
        defaults = {"messages": [{"role": "user", "content": content}], "temperature": 0}
        return fleet.openai.chat.completions.create(
            **defaults | {"model": model, "max_tokens": 6} | options
        )

    return ask


@pytest.fixture
def complete(fleet, model):
    def complete(prompt="The capital of France is", **options):
        defaults = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": 4}
        return fleet.openai.completions.create(**defaults | options)

    return complete


@pytest.fixture(scope="module")
def plain_smol():
    from tests.support.models import SMOL, plain_model

    return plain_model(SMOL)
