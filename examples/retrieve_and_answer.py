"""Embeds, retrieves, reranks and answers with LangChain. All three models are on one fleet.

pip install langchain-openai cohere numpy
export CO_API_URL=http://127.0.0.1:8000 CO_API_KEY=unused
export OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=unused
python examples/retrieve_and_answer.py
"""

import cohere
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

QUESTION = "When does the museum close on Fridays?"
PASSAGES = [
    "The museum's café serves lunch from noon.",
    "Tickets cost 12 euros, and children enter free.",
    "On Fridays the museum closes at 9 pm.",
    "The museum is closed on Mondays.",
    "The number 4 tram stops at the main entrance.",
    "Dogs must be kept on a lead in the park.",
]

# Left to itself, LangChain sends the token ids of OpenAI's tokenizer in place of text.
embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False)
retriever = InMemoryVectorStore.from_texts(PASSAGES, embeddings).as_retriever(
    search_kwargs={"k": 3}
)


def best_passage(question: str) -> str:
    found = [document.page_content for document in retriever.invoke(question)]
    ranking = cohere.ClientV2().rerank(model="reranker", query=question, documents=found, top_n=1)
    return found[ranking.results[0].index]


answer = (
    ChatPromptTemplate([("user", "{passage}\n\n{question}")])
    | ChatOpenAI(model="chat", temperature=0, max_completion_tokens=24)
    | StrOutputParser()
)
chain = RunnablePassthrough.assign(passage=lambda given: best_passage(given["question"])).assign(
    answer=answer
)

result = chain.invoke({"question": QUESTION})
print("Passage:", result["passage"])
print("Answer:", result["answer"])
