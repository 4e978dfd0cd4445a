// The Similarity tab, on /v1/embeddings: ranks texts by the cosine of their vectors.

import { send } from "./api.js";
import { checkText, linesOf } from "./dom.js";
import { mountRanking } from "./ranking.js";

const dot = (a, b) => a.reduce((total, value, index) => total + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);

export function mount(panel) {
  const { text, others } = panel.querySelector("form").elements;

  function call() {
    const body = {
      model: panel.querySelector(".model").value,
      input: [text.value, ...linesOf(others)],
      truncate_prompt_tokens: -1,
    };
    return { path: "v1/embeddings", body };
  }

  async function rank(signal) {
    checkText(text, "Text");
    checkText(others, "Others");
    const request = call();
    const [first, ...rest] = (await send(request, signal)).data;
    const rows = rest.map(({ index, embedding, truncated }) => ({
      text: request.body.input[index],
      score: cosine(first.embedding, embedding),
      notes: [
        `Text ${index}`,
        first.truncated && "“Text” was cut to the model's limit",
        truncated && "this line was cut to the model's limit",
      ],
    }));
    const note = `${first.embedding.length} dimensions`;
    return { rows: rows.sort((a, b) => b.score - a.score), note };
  }

  return { call, onClient: mountRanking(panel, rank) };
}
