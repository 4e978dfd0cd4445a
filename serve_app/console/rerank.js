// The Rerank tab, on /rerank.

import { modelPath, send } from "./api.js";
import { Activity, duration, linesOf, onSubmit, scoreRow } from "./dom.js";

export function mount(panel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const form = panel.querySelector("form");
  const activity = new Activity(panel, form);

  function call() {
    const { query, documents, instruction } = form.elements;
    const body = {
      query: query.value,
      documents: linesOf(documents),
      ...(instruction.value && { instruction: instruction.value }),
      return_margin: true,
    };
    return { path: modelPath(part("model").value, "rerank"), body };
  }

  async function rerank(signal) {
    const [request, startedMs] = [call(), performance.now()];
    part("results").replaceChildren();
    part("timing").textContent = "";
    const { results } = await send(request, signal);
    part("timing").textContent = duration(performance.now() - startedMs);
    part("results").append(...results.map((each) => row(each, request.body.documents[each.index])));
  }

  onSubmit(form, () => activity.busy || activity.run(rerank));
  return { call };
}

function row(result, text) {
  return scoreRow(text, result.score, [
    `Document ${result.index + 1}`,
    `margin ${result.margin.toFixed(2)}`,
    result.query_truncated && "the query was cut",
    result.document_truncated && "the document was cut",
  ]);
}
