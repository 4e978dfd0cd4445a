"""Picks a passage with Cohere's SDK, then answers from it with OpenAI's. Both call one fleet.

pip install cohere openai
export CO_API_URL=http://127.0.0.1:8000 CO_API_KEY=unused
export OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=unused
python examples/rerank_then_answer.py
"""

import cohere
import openai

QUESTION = "When does the museum close on Fridays?"
PASSAGES = [
    "The museum's café serves lunch from noon.",
    "Tickets cost 12 euros, and children enter free.",
    "On Fridays the museum closes at 9 pm.",
    "The number 4 tram stops at the main entrance.",
]

ranking = cohere.ClientV2().rerank(model="reranker", query=QUESTION, documents=PASSAGES, top_n=1)
passage = PASSAGES[ranking.results[0].index]
print("Passage:", passage)

reply = openai.OpenAI().chat.completions.create(
    model="chat",
    messages=[{"role": "user", "content": f"{passage}\n\n{QUESTION}"}],
    temperature=0,
    max_completion_tokens=24,
)
print("Answer:", reply.choices[0].message.content)
