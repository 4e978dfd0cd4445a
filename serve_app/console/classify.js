// The Classify tab, on /predict: every label of the model, most likely first.

import { modelPath, send } from "./api.js";
import { checkText } from "./dom.js";
import { mountRanking } from "./ranking.js";

export function mount(panel) {
  const { text, second, truncate } = panel.querySelector("form").elements;

  function call() {
    const body = {
      inputs: second.value.trim() ? [text.value, second.value] : text.value,
      ...(truncate.value && { truncate: true }),
    };
    return { path: modelPath(panel.querySelector(".model").value, "predict"), body };
  }

  async function rank(signal) {
    checkText(text, "Text");
    const labels = await send(call(), signal);
    return { rows: labels.map(({ label, score }) => ({ text: label, score })) };
  }

  return { call, onClient: mountRanking(panel, rank) };
}
