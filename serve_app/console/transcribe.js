// The Transcribe tab, on /v1/audio. The last transcript is kept, and the recording is not.

import { send } from "./api.js";
import { Activity, download, duration, element, onDropFiles, onSubmit } from "./dom.js";
import { keep, keepFields, kept } from "./kept_fields.js";

const NAME = "transcript";

export function mount(panel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const form = panel.querySelector("form");
  const { file, task, language, prompt } = form.elements;
  const activity = new Activity(panel, form);
  const fillFields = keepFields(panel);

  function call() {
    const fields = {
      file: file.files[0] ?? new File([], "recording.mp3"),
      model: part("model").value,
      ...(language.value.trim() && !language.disabled && { language: language.value.trim() }),
      ...(prompt.value.trim() && { prompt: prompt.value }),
      response_format: "verbose_json",
    };
    return { path: `v1/audio/${task.value}`, form: fields };
  }

  function draw() {
    const { segments, timing } = kept(NAME) ?? {};
    const rows = Array.isArray(segments) ? segments.map(segmentRow) : [];
    const isSilent = segments?.length === 0;
    part("transcript").replaceChildren(
      ...(isSilent ? [element("li", "muted", "No speech was heard.")] : rows),
    );
    part("timing").textContent = timing ?? "";
    part("download").hidden = rows.length === 0;
  }

  async function transcribe(signal) {
    if (file.files.length === 0) throw new Error("Pick a recording, or drop one here.");
    const [request, startedMs] = [call(), performance.now()];
    const { name } = request.form.file;
    part("timing").textContent = `Listening to ${name}…`;
    try {
      const answer = await send(request, signal);
      const took = `${clock(answer.duration)} in ${duration(performance.now() - startedMs)}`;
      keep(NAME, {
        name,
        segments: answer.segments.map(({ start, text }) => ({ start, text: text.trim() })),
        timing: [name, answer.language, took].filter(Boolean).join(" · "),
      });
    } finally {
      draw();
    }
  }

  const showTask = () => (language.disabled = task.value === "translations");

  function onClient() {
    activity.stop();
    file.value = "";
    fillFields();
    showTask();
    draw();
  }

  onSubmit(form, () => activity.busy || activity.run(transcribe));
  onDropFiles(panel, ([first]) => {
    const transfer = new DataTransfer();
    transfer.items.add(first);
    file.files = transfer.files;
  });
  task.addEventListener("change", showTask);
  part("download").addEventListener("click", () => {
    const { name, segments } = kept(NAME);
    const lines = segments.map(({ text }) => `${text}\n`);
    download(`${name.replace(/\.[^.]*$/, "")}.txt`, new Blob(lines, { type: "text/plain" }));
  });
  return { call, onClient, hasStored: () => Boolean(kept(NAME)) };
}

/** As 0:07, or 1:02:07. */
function clock(seconds) {
  const [hours, minutes, rest] = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  const padded = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${padded(minutes)}` : minutes}:${padded(rest)}`;
}

function segmentRow({ start, text }) {
  const said = Object.assign(element("p", "text", text), { dir: "auto" });
  return element("li", "", element("time", "muted", clock(start)), said);
}
