// The Batches tab: starts a batch from a file, and shows the client's own as they run.

import { fetchBlob, send } from "./api.js";
import { Activity, download, element, onDropFiles, onSubmit, showError, update } from "./dom.js";

const PAGE_SIZE = 20;
const ERRORS_SHOWN = 5;
const RUNNING = ["validating", "in_progress"];
const PEEKED_BYTES = 2 ** 24; // the longest line
const URL_FIELD = /(?<!\\)"url"\s*:\s*"(\\?\/[^"]{1,40})"/;

const number = (value) => value.toLocaleString("en");
const listing = (after) => ({
  path: `v1/batches?limit=${PAGE_SIZE}${after ? `&after=${after}` : ""}`,
});

export function mount(panel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const form = panel.querySelector("form");
  const { file, endpoint } = form.elements;
  const activity = new Activity(panel, form);
  let cursors = []; // of the pages before the one that shows
  let lastId = null;
  let reading = null;
  let guessing = null;

  async function refresh() {
    reading?.abort();
    const { signal } = (reading = new AbortController());
    const page = await send(listing(cursors.at(-1)), signal).catch((error) => error);
    if (signal.aborted) return;
    reading = null;
    showError(part("unlisted"), page instanceof Error ? page : null);
    if (page instanceof Error) return;
    lastId = page.last_id;
    update(part("batch-list"), ...page.data.map(batchRow));
    part("older").hidden = !page.has_more;
    part("newer").hidden = cursors.length === 0;
  }

  function turnTo(others) {
    cursors = others;
    return refresh();
  }

  async function start(signal) {
    if (file.files.length === 0) throw new Error("Pick a JSON Lines file, or drop one here.");
    await guessing;
    const upload = { path: "v1/files", form: { purpose: "batch", file: file.files[0] } };
    const { id, filename } = await send(upload, signal);
    const body = { input_file_id: id, endpoint: endpoint.value, metadata: { filename } };
    await send({ path: "v1/batches", body }, signal);
    file.value = "";
    await turnTo([]);
  }

  /** The lines name their endpoint. */
  async function guessEndpoint() {
    const head = await file.files[0]?.slice(0, PEEKED_BYTES).text().catch(() => "");
    const url = head?.match(URL_FIELD)?.[1].replaceAll("\\", "");
    if ([...endpoint.options].some(({ value }) => value === url)) endpoint.value = url;
  }

  async function act({ cancel, fileId, name }) {
    showError(activity.error, null);
    if (fileId) download(name, await fetchBlob({ path: `v1/files/${fileId}/content` }));
    else if (cancel && confirm("Cancel this batch? The answers so far are kept.")) {
      await send({ path: `v1/batches/${cancel}/cancel`, body: {} });
      await refresh();
    }
  }

  function onClient() {
    activity.stop();
    reading?.abort();
    [reading, cursors, file.value] = [null, [], ""];
    part("batch-list").replaceChildren();
    part("older").hidden = part("newer").hidden = true;
  }

  onSubmit(form, () => activity.busy || activity.run(start));
  onDropFiles(panel, ([first]) => {
    const transfer = new DataTransfer();
    transfer.items.add(first);
    file.files = transfer.files;
    guessing = guessEndpoint();
  });
  file.addEventListener("change", () => (guessing = guessEndpoint()));
  part("older").addEventListener("click", () => turnTo([...cursors, lastId]));
  part("newer").addEventListener("click", () => turnTo(cursors.slice(0, -1)));
  part("batch-list").addEventListener("click", ({ target }) => {
    if (target.matches("button")) act(target.dataset).catch((e) => showError(activity.error, e));
  });
  const onPlan = () => panel.hidden || reading || refresh();
  return { call: listing, onShow: refresh, onPlan, onClient };
}

function batchRow(batch) {
  const { total, completed, failed } = batch.request_counts;
  const about = [batch.model, batch.endpoint, new Date(1000 * batch.created_at).toLocaleString()];
  const counts = [
    `${number(completed)} of ${number(total)} answered`,
    failed > 0 && `${number(failed)} failed`,
    `${number(batch.usage.total_tokens)} tokens`,
  ];
  const errors = batch.errors?.data ?? [];
  const problems = errors
    .slice(0, ERRORS_SHOWN)
    .map(({ line, message }) => (line ? `Line ${line}: ${message}` : message));
  if (errors.length > ERRORS_SHOWN) problems.push(`GET /v1/batches/${batch.id} names more.`);
  const title = element("h3", "", batch.metadata?.filename ?? batch.id);
  const status = element("span", `status ${batch.status}`, batch.status.replace("_", " "));
  const summary = element("span", "", counts.filter(Boolean).join(" · "));
  return element(
    "li",
    "card",
    element("div", "heading", Object.assign(title, { title: batch.id }), status),
    element("p", "muted", about.filter(Boolean).join(" · ")),
    ...(total ? [progress(batch.request_counts)] : []),
    ...(batch.waiting_for ? [element("p", "notice", `Waiting: ${batch.waiting_for}`)] : []),
    ...(problems.length ? [element("p", "error text", problems.join("\n"))] : []),
    element("div", "buttons", ...(total ? [summary] : []), ...buttonsFor(batch)),
  );
}

function progress({ total, completed, failed }) {
  const segments = Object.entries({ blue: completed, red: failed }).map(([colour, count]) => {
    const segment = element("div", `segment ${colour}`);
    segment.style.width = `${(100 * count) / total}%`;
    return segment;
  });
  const done = { ariaValueMax: total, ariaValueNow: completed + failed, ariaLabel: "Lines done" };
  return Object.assign(element("div", "bar", ...segments), { role: "progressbar", ...done });
}

function buttonsFor({ id, status, output_file_id: output, error_file_id: error }) {
  const offers = [
    ["Cancel", RUNNING.includes(status) && { cancel: id }],
    ["Answers", output && { fileId: output, name: `${id}_output.jsonl` }],
    ["Errors", error && { fileId: error, name: `${id}_error.jsonl` }],
  ];
  return offers
    .filter(([, data]) => data)
    .map(([label, data]) => {
      const button = element("button", "", label);
      Object.assign(button.dataset, data);
      return button;
    });
}
