"""A tool-calling round trip with LangChain. Nothing in it is particular to Fleetserve.

pip install langchain-openai
export OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=unused
python examples/langchain_tools.py
"""

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI


@tool
def temperature(city: str) -> str:
    """Look up today's temperature in a city."""
    celsius = {"Oslo": 4, "Rome": 17, "Cairo": 29}.get(city)
    return f"{city} is unknown." if celsius is None else f"It is {celsius} degrees in {city}."


model = ChatOpenAI(model="chat", temperature=0, max_completion_tokens=48)
messages: list[BaseMessage] = [HumanMessage("What is the temperature in Rome?")]

# A small model seldom decides on a call by itself. When one is required, a grammar enforces it.
request = model.bind_tools([temperature], tool_choice="required", parallel_tool_calls=False).invoke(
    messages
)
messages.append(request)
for call in request.tool_calls:
    messages.append(temperature.invoke(call))
    print(f"Call: {call['name']}({call['args']}) -> {messages[-1].content}")

print("Answer:", model.invoke(messages).content)
