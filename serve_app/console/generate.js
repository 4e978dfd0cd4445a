// The Generate tab, on /generate/stream.

import { modelPath, stream } from "./api.js";
import { Activity, duration, element, numbersOf, onSubmit } from "./dom.js";

export function mount(panel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const form = panel.querySelector("form");
  const activity = new Activity(panel, form);

  function call() {
    const body = { prompt: form.elements.prompt.value, ...numbersOf(form) };
    return { path: modelPath(part("model").value, "generate/stream"), body };
  }

  async function generate(signal) {
    const [request, startedMs, timing] = [call(), performance.now(), part("timing")];
    const elapsed = () => duration(performance.now() - startedMs);
    const continuation = element("span", "continuation");
    part("output").replaceChildren(element("span", "muted", request.body.prompt), continuation);
    timing.textContent = "";
    for await (const { token, done, context_full: isFull } of stream(request, signal)) {
      if (done) {
        const reason = isFull && "Stopped: the model's context is full";
        const parts = [timing.textContent, `${elapsed()} in all`, reason];
        timing.textContent = parts.filter(Boolean).join(" · ");
      } else {
        timing.textContent ||= `First token in ${elapsed()}`;
        continuation.append(token);
      }
    }
  }

  onSubmit(form, () => activity.busy || activity.run(generate));
  return { call };
}
