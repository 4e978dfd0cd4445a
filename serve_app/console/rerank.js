// The Rerank tab, on /rerank.

import { modelPath, send } from "./api.js";
import { Activity, duration, element, onSubmit } from "./dom.js";

export function mount(panel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const form = panel.querySelector("form");
  const activity = new Activity(panel, form);

  function call() {
    const { query, documents, instruction } = form.elements;
    const body = {
      query: query.value,
      documents: documents.value.split("\n").filter((line) => line.trim()),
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
  const meter = element("span", "share blue");
  meter.style.width = `${100 * result.score}%`;
  const notes = [
    `Document ${result.index + 1}`,
    `margin ${result.margin.toFixed(2)}`,
    result.query_truncated && "the query was cut",
    result.document_truncated && "the document was cut",
  ];
  return element(
    "li",
    "",
    element("p", "text", text),
    element("b", "score", result.score.toFixed(4)),
    element("div", "bar", meter),
    element("small", "muted", notes.filter(Boolean).join(" · ")),
  );
}
