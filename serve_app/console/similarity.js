// The Similarity tab, on /v1/embeddings: ranks texts by the cosine of their vectors.

import { send } from "./api.js";
import { Activity, duration, linesOf, onSubmit, scoreRow } from "./dom.js";

const dot = (a, b) => a.reduce((total, value, index) => total + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);

export function mount(panel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const form = panel.querySelector("form");
  const activity = new Activity(panel, form);

  function call() {
    const input = [form.elements.text.value, ...linesOf(form.elements.others)];
    return { path: "v1/embeddings", body: { model: part("model").value, input } };
  }

  async function compare(signal) {
    const [request, startedMs] = [call(), performance.now()];
    part("results").replaceChildren();
    part("timing").textContent = "";
    const [first, ...others] = (await send(request, signal)).data;
    const elapsed = duration(performance.now() - startedMs);
    part("timing").textContent = `${first.embedding.length} dimensions · ${elapsed}`;
    const ranked = others
      .map(({ index, embedding }) => ({ index, score: cosine(first.embedding, embedding) }))
      .sort((a, b) => b.score - a.score);
    for (const { index, score } of ranked) {
      part("results").append(scoreRow(request.body.input[index], score, [`Text ${index}`]));
    }
  }

  onSubmit(form, () => activity.busy || activity.run(compare));
  return { call };
}
