// The Generate tab, on /generate/stream. Each text is kept in storage as `generated ID`, which is
// `{owner, prompt, text, timing}`.

import { modelPath, stream } from "./api.js";
import { maySee, owner } from "./client.js";
import { Activity, duration, element, numbersOf, onSubmit, update } from "./dom.js";
import { keepFields } from "./kept_fields.js";
import * as storage from "./storage.js";

const PREFIX = "generated ";

/** The client's texts, newest first. */
function storedRuns() {
  const runs = storage.under(PREFIX).map(([id, run]) => ({ ...run, id }));
  return runs.filter((run) => run.text && maySee(run.owner)).sort((a, b) => (a.id < b.id ? 1 : -1));
}

export function mount(panel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const form = panel.querySelector("form");
  const activity = new Activity(panel, form);
  const fillFields = keepFields(panel);

  function call() {
    const body = { prompt: form.elements.prompt.value, ...numbersOf(form) };
    return { path: modelPath(part("model").value, "generate/stream"), body };
  }

  function drawLatest(run) {
    update(part("output"), ...(run ? textOf(run, "continuation") : []));
    part("timing").textContent = run?.timing ?? "";
  }

  function drawEarlier(runs) {
    part("earlier").hidden = runs.length === 0;
    update(part("runs"), ...runs.map((run) => element("p", "text", ...textOf(run, ""))));
  }

  function draw() {
    const [latest, ...earlier] = storedRuns();
    drawLatest(latest);
    drawEarlier(earlier);
  }

  async function generate(signal) {
    const [request, startedMs, id] = [call(), performance.now(), storage.newId()];
    const elapsed = () => duration(performance.now() - startedMs);
    const run = { owner: owner(), prompt: request.body.prompt, text: "", timing: "" };
    drawEarlier(storedRuns());
    drawLatest(run);
    for await (const { token, done, context_full: isFull } of stream(request, signal)) {
      if (signal.aborted) return;
      if (done) {
        const reason = isFull && "Stopped: the model's context is full";
        run.timing = [run.timing, `${elapsed()} in all`, reason].filter(Boolean).join(" · ");
      } else {
        run.timing ||= `First token in ${elapsed()}`;
        run.text += token;
      }
      if (run.text) storage.put(PREFIX + id, run);
      drawLatest(run);
    }
  }

  function onClient() {
    activity.stop();
    fillFields();
    draw();
  }

  onSubmit(form, () => activity.busy || activity.run(generate));
  part("erase").addEventListener("click", () => {
    if (!confirm("Erase every generated text? This cannot be undone.")) return;
    storage.remove(...storedRuns().map(({ id }) => PREFIX + id));
    draw();
  });
  return { call, onClient, hasStored: () => storedRuns().length > 0 };
}

function textOf({ prompt, text }, className) {
  return [element("span", "muted", prompt), element("span", className, text)];
}
