// What Rerank, Similarity and Classify share: a form, and a list of texts with a bar for each score.

import { Activity, duration, element, onSubmit } from "./dom.js";
import { keep, keepFields, kept } from "./kept_fields.js";

/**
 * `rank(signal)` gives `{rows, note}`, and a row is `{text, score, notes}`. The last ranking stays
 * until the next has arrived. Returns the tab's `onClient`.
 */
export function mountRanking(panel, rank) {
  const part = (name) => panel.querySelector(`.${name}`);
  const form = panel.querySelector("form");
  const activity = new Activity(panel, form);
  const fillFields = keepFields(panel);
  const name = `ranking ${panel.id}`;

  function draw() {
    const { rows, timing } = kept(name) ?? {};
    part("results").replaceChildren(...(Array.isArray(rows) ? rows.map(scoreRow) : []));
    part("timing").textContent = timing ?? "";
  }

  async function run(signal) {
    const startedMs = performance.now();
    const { rows, note } = await rank(signal);
    keep(name, { rows, timing: joined([note, duration(performance.now() - startedMs)]) });
    draw();
  }

  onSubmit(form, () => activity.busy || activity.run(run));
  return () => {
    activity.stop();
    fillFields();
    draw();
  };
}

const joined = (notes) => [notes].flat().filter(Boolean).join(" · ");

/** A score is at most 1. */
function scoreRow({ text, score, notes }) {
  const meter = element("span", "segment blue");
  meter.style.width = `${100 * Math.max(0, score)}%`;
  return element(
    "li",
    "",
    element("p", "text", text),
    element("b", "score", Number(score).toFixed(4)),
    element("div", "bar", meter),
    element("small", "muted", joined(notes)),
  );
}
