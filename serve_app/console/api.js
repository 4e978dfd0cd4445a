// Talks to the fleet. A call is `{path, body}`, or `{path, form}` for an upload. It can be sent,
// streamed or written as curl.

import { session } from "./storage.js";

export const ROOT = new URL("..", import.meta.url); // wherever the route prefix puts it
const KEY = `key ${ROOT.pathname}`;
const MAX_ARGUMENT_CHARS = 30000; // Linux takes 128 KiB

export const apiKey = () => String(session.get(KEY) ?? "");
export const setApiKey = (key) => session.set(KEY, key);
export const modelPath = (model, route) => `models/${encodeURIComponent(model)}/${route}`;

export async function send(call, signal) {
  return (await open(call, signal)).json();
}

export const fetchBlob = async (call) => (await open(call)).blob();

/** Yields the JSON of each `data:` line. Throws on an error frame, and if the stream is cut. */
export async function* stream(call, signal) {
  const reader = (await open(call, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  const next = () => reader.read().catch(() => ({ done: true }));
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const frame = JSON.parse(line.slice("data: ".length));
      if (frame.error) throw new Error(causeOf(frame));
      yield frame;
      if (frame.done) return;
    }
  }
  throw new Error("The connection closed before the reply ended.", { cause: "network" });
}

/** The key itself stays out of it, since commands get pasted into chats and tickets. */
export function asCurl({ path, body, form = {} }) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const lines = [`curl -sSN ${quote(new URL(path, ROOT).href)}`];
  if (apiKey()) lines.push('-H "Authorization: Bearer $API_KEY"');
  if (body) {
    const json = JSON.stringify(body);
    const data = json.length > MAX_ARGUMENT_CHARS ? `@- <<'JSON'\n${json}\nJSON` : quote(json);
    lines.push("-H 'Content-Type: application/json'", `-d ${data}`);
  }
  for (const [name, value] of Object.entries(form)) {
    if (typeof value === "string") lines.push(`--form-string ${quote(`${name}=${value}`)}`);
    else lines.push(`-F ${quote(`${name}=@"${value.name.replace(/["\\]/g, "\\$&")}"`)}`);
  }
  return lines.join(" \\\n  ");
}

function formData(fields) {
  const data = new FormData();
  for (const [name, value] of Object.entries(fields)) data.append(name, value);
  return data;
}

async function open({ path, body, form }, signal) {
  if (/[^ -~]/.test(apiKey())) {
    throw new Error("An API key is made of ASCII characters.", { cause: "key" });
  }
  const response = await fetch(new URL(path, ROOT), {
    method: body || form ? "POST" : "GET",
    headers: {
      ...(body && { "Content-Type": "application/json" }),
      ...(apiKey() && { Authorization: `Bearer ${apiKey()}` }),
    },
    body: form ? formData(form) : JSON.stringify(body),
    signal,
  }).catch(() => {
    throw new Error("The fleet does not answer.", { cause: "network" });
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const cause = apiKey() ? "The fleet refuses this API key." : "This fleet needs an API key.";
    throw new Error(`${cause} Enter one at the top of the page.`, { cause: "key" });
  }
  const cause = causeOf(await response.json().catch(() => ({})));
  throw new Error(`${response.status}: ${cause ?? response.statusText}`);
}

function causeOf({ error, detail }) {
  if (!Array.isArray(detail)) return error?.message ?? error ?? detail;
  return detail.map(({ loc, msg }) => `${loc.slice(1).join(".")}: ${msg}`).join("; ");
}
