// The Rerank tab, on /rerank.

import { modelPath, send } from "./api.js";
import { checkText, linesOf } from "./dom.js";
import { mountRanking } from "./ranking.js";

export function mount(panel) {
  const { query, documents, instruction } = panel.querySelector("form").elements;

  function call() {
    const body = {
      query: query.value,
      documents: linesOf(documents),
      ...(instruction.value && { instruction: instruction.value }),
      return_margin: true,
    };
    return { path: modelPath(panel.querySelector(".model").value, "rerank"), body };
  }

  async function rank(signal) {
    checkText(query, "Query");
    checkText(documents, "Documents");
    const request = call();
    const { results } = await send(request, signal);
    return { rows: results.map((result) => row(result, request.body.documents[result.index])) };
  }

  return { call, onClient: mountRanking(panel, rank) };
}

function row(result, text) {
  const notes = [
    `Document ${result.index + 1}`,
    `margin ${result.margin.toFixed(2)}`,
    result.query_truncated && "the query was cut",
    result.document_truncated && "the document was cut",
  ];
  return { text, score: result.score, notes };
}
