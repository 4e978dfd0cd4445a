// The frame around the tabs: which one shows, the API key, copy as curl, and polling /plan.
// A tab is `mount(panel)`, which returns `{call}` and, if it needs them, `onPlan`, `onLost`
// and `onHide`.

import { apiKey, asCurl, send, setApiKey } from "./api.js";
import * as arena from "./arena.js";
import * as chat from "./chat.js";
import { onSubmit, update } from "./dom.js";
import * as fleet from "./fleet.js";
import * as generate from "./generate.js";
import * as rerank from "./rerank.js";
import * as similarity from "./similarity.js";

const POLL_MS = 1500;
const POLL_TIMEOUT_MS = 15000;
const COPIED_MS = 1500;

const byId = (id) => document.getElementById(id);
const modules = { fleet, chat, rerank, similarity, generate, arena };
const tabs = Object.entries(modules).map(([id, module]) => ({
  id,
  button: byId(`tab-${id}`),
  panel: byId(id),
  kind: byId(id).dataset.kind,
  ...module.mount(byId(id)),
}));
const ownModel = document.body.dataset.model; // of /models/{name}/index
let current = null;
let plan = null;
let kinds = {}; // of every model, also of those that could not be planned
let polls = 0;

function namesOf(kind) {
  return Object.keys(plan.models).filter((name) => plan.models[name].kind === kind);
}

function tabInUrl() {
  const ownKind = kinds[ownModel];
  const named = tabs.find((tab) => `#${tab.id}` === location.hash);
  return named ?? tabs.find((tab) => ownKind && tab.kind === ownKind) ?? tabs[0];
}

function show() {
  const shown = tabInUrl();
  if (shown !== current) current?.onHide?.();
  current = shown;
  const usable = plan !== null && (!shown.kind || namesOf(shown.kind).length > 0);
  for (const tab of tabs) {
    tab.button.ariaSelected = String(tab === shown);
    tab.button.tabIndex = tab === shown ? 0 : -1;
    tab.panel.hidden = tab !== shown || !usable;
  }
  byId("absent").hidden = usable || plan === null;
  if (plan === null) return;
  const failed = Object.keys(plan.failed).filter((name) => kinds[name] === shown.kind);
  const causes = failed.map((name) => `“${name}” could not be loaded: ${plan.failed[name]}`);
  update(byId("absent"), causes.join(" ") || `This fleet has no model of the kind “${shown.kind}”.`);
  update(byId("notice"), ...(usable ? noticesFor(shown) : []));
}

/** Why a model that is selected in the tab may not answer at once. */
function noticesFor(tab) {
  const names = new Set([...tab.panel.querySelectorAll("select.model")].map(({ value }) => value));
  return [...names].flatMap((name) => {
    const notice = {
      idle: "has no replica now. A request starts one, which takes a while.",
      starting: "is starting. Requests wait for it.",
      asleep: "is asleep. A request wakes it.",
      waking: "is waking.",
      failed: `could not be loaded: ${plan.failed[name]}`,
    }[fleet.statusOf(plan.models[name])];
    return notice ? `“${name}” ${notice} ` : [];
  });
}

function choose(tab) {
  if (tab !== current) history.pushState(null, "", `#${tab.id}`);
  tab.button.focus();
  show();
  if (!tab.kind) poll();
}

function offerModels(select, names) {
  if (String([...select.options].map((option) => option.value)) === String(names)) return;
  const chosen = select.value || ownModel;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

async function readPlan(signal) {
  const answer = await send(fleet.PLAN, signal);
  const { models } = Object.keys(answer.failed).length ? await send({ path: "" }, signal) : answer;
  kinds = Object.fromEntries(Object.entries(models).map(([name, { kind }]) => [name, kind]));
  return answer;
}

async function poll() {
  const turn = ++polls;
  const answer = await readPlan(AbortSignal.timeout(POLL_TIMEOUT_MS)).catch((error) => error);
  if (turn !== polls) return; // a later one has the later key
  const problem = answer instanceof Error ? answer.message : "";
  if (byId("connection").textContent !== problem) byId("connection").textContent = problem;
  if (problem) return tabs.forEach((tab) => tab.onLost?.());
  plan = answer;
  for (const tab of tabs) {
    for (const select of tab.panel.querySelectorAll("select.model")) {
      offerModels(select, namesOf(tab.kind));
    }
    tab.onPlan?.(plan);
  }
  show();
}

async function keepPolling() {
  if (plan === null || !document.hidden) await poll();
  setTimeout(keepPolling, POLL_MS);
}

async function copyAsCurl(tab, button) {
  const command = asCurl(tab.call());
  try {
    await navigator.clipboard.writeText(command); // a page on plain HTTP has one only on localhost
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy as curl"), COPIED_MS);
  } catch {
    const field = byId("command").querySelector("textarea");
    field.value = command;
    byId("command").showModal();
    field.select();
  }
}

for (const [index, tab] of tabs.entries()) {
  const curl = tab.panel.querySelector(".curl");
  curl.addEventListener("click", () => copyAsCurl(tab, curl));
  tab.button.addEventListener("click", () => choose(tab));
  tab.button.addEventListener("keydown", (event) => {
    const next = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 }[event.key];
    if (next === undefined || event.altKey) return;
    event.preventDefault();
    choose(tabs.at(next % tabs.length));
  });
}
addEventListener("hashchange", show);
byId("key").value = apiKey();
addEventListener("change", ({ target }) => target.matches("select.model") && show());
byId("key").addEventListener("input", (event) => {
  setApiKey(event.target.value.trim());
  for (const line of document.querySelectorAll(".about-key")) line.textContent = "";
});
onSubmit(byId("key-form"), poll);
show();
keepPolling();
