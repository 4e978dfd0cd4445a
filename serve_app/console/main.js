// The frame around the tabs: which one shows, the API key, copy as curl, and polling /plan.
// A tab is `mount(panel, pageModel)`, which returns `{call}` and, if it needs them, `onPlan`,
// `onLost`, `onShow`, `onHide`, `onKey`, `onClient` and `hasStored`.

import { ROOT, apiKey, asCurl, modelPath, send, setApiKey } from "./api.js";
import * as arena from "./arena.js";
import * as batches from "./batches.js";
import * as chat from "./chat.js";
import * as classify from "./classify.js";
import { setClient } from "./client.js";
import { onSubmit, showError, update } from "./dom.js";
import * as fleet from "./fleet.js";
import * as generate from "./generate.js";
import { modelsOf, mountFinder, offerModels, readAdapters } from "./model_picker.js";
import * as rerank from "./rerank.js";
import * as similarity from "./similarity.js";
import { hasUnsaved } from "./storage.js";
import * as transcribe from "./transcribe.js";

const POLL_MS = 1500;
const POLL_TIMEOUT_MS = 15000;
const COPIED_MS = 1500;

const byId = (id) => document.getElementById(id);
// The NAME of /models/NAME/index, which may be an alias.
const pageModel = decodeURIComponent(
  location.pathname.slice(ROOT.pathname.length).split("/")[1] ?? "",
);
const ofModels = { chat, rerank, similarity, classify, transcribe, generate, arena };
const tabs = Object.entries({ fleet, ...ofModels, batches }).map(([id, module]) => ({
  id,
  button: byId(`tab-${id}`),
  panel: byId(id),
  kind: byId(id).dataset.kind,
  ...module.mount(byId(id), pageModel),
}));
let current = null;
let plan = null; // with `adapters`, `kinds` and `ownModel`; null until the fleet lets us in
let polls = 0;

function tabInUrl() {
  const ownKind = plan?.kinds[plan.ownModel.name];
  const named = tabs.find((tab) => `#${tab.id}` === location.hash);
  return named ?? tabs.find((tab) => ownKind && tab.kind === ownKind) ?? tabs[0];
}

function show() {
  const shown = tabInUrl();
  if (shown !== current) current?.onHide?.();
  current = shown;
  const hasModel = plan !== null && (!shown.kind || modelsOf(plan, shown.kind).size > 0);
  const isVisible = hasModel || (plan !== null && shown.hasStored?.());
  const appears = isVisible && shown.panel.hidden;
  for (const tab of tabs) {
    tab.button.ariaSelected = String(tab === shown);
    tab.button.tabIndex = tab === shown ? 0 : -1;
    tab.panel.hidden = tab !== shown || !isVisible;
  }
  update(byId("absent"), ...(plan === null || hasModel ? [] : [whyNoModel(shown.kind)]));
  update(byId("notice"), ...(hasModel ? [...ownModelNotices(), ...noticesFor(shown)] : []));
  if (appears) shown.onShow?.();
}

const failureOf = (name) => `“${name}” could not be loaded: ${plan.failed[name]}`;

function whyNoModel(kind) {
  const failed = Object.keys(plan.failed).filter((name) => plan.kinds[name] === kind);
  return failed.map(failureOf).join(" ") || `This fleet has no model of the kind “${kind}”.`;
}

/** Why the page's own model is not on offer. */
function ownModelNotices() {
  const { name, problem } = plan.ownModel;
  if (problem) return [`${problem} `];
  return name in plan.failed && !(name in plan.models) ? [`${failureOf(name)} `] : [];
}

/** Why a model that is selected in the tab may not answer at once. */
function noticesFor(tab) {
  const baseOf = ({ value }) => plan.adapters.get(value)?.parent ?? value;
  const names = new Set([...tab.panel.querySelectorAll("select.model")].map(baseOf));
  return [...names].flatMap((name) => {
    const notice = {
      idle: "has no replica now. A request starts one, which takes a while.",
      starting: "is starting. Requests wait for it.",
      asleep: "is asleep. A request wakes it.",
      waking: "is waking.",
      failed: `could not be loaded: ${plan.failed[name]}`,
    }[fleet.statusOf(plan.models[name] ?? {})];
    return notice ? `“${name}” ${notice} ` : [];
  });
}

function choose(tab) {
  if (tab !== current) history.pushState(null, "", `#${tab.id}`);
  tab.button.focus();
  show();
  if (!tab.kind) poll();
}

async function readPlan(signal) {
  const answer = await send(fleet.PLAN, signal);
  answer.adapters = await readAdapters(answer, signal);
  // Only `/` has the kinds of models that could not be planned.
  const { models } = Object.keys(answer.failed).length ? await send({ path: "" }, signal) : answer;
  const named = [...Object.entries({ ...models, ...answer.routes }), ...answer.adapters];
  const kinds = Object.fromEntries(named.map(([name, { kind }]) => [name, kind]));
  if (!pageModel || pageModel in kinds) return { ...answer, kinds, ownModel: { name: pageModel } };
  const ownModel = await send({ path: modelPath(pageModel, "") }, signal).catch((error) => ({
    problem: error.message,
  }));
  return { ...answer, kinds, ownModel };
}

async function poll() {
  const turn = ++polls;
  const answer = await readPlan(AbortSignal.timeout(POLL_TIMEOUT_MS)).catch((error) => error);
  if (turn !== polls) return; // a later one has the later key
  const error = answer instanceof Error ? answer : null;
  showError(byId("connection"), error);
  if (error && error.cause !== "key") return tabs.forEach((tab) => tab.onLost?.());
  plan = error ? null : answer;
  if (setClient(plan === null ? undefined : (plan.client ?? null))) startAfresh();
  for (const tab of plan === null ? [] : tabs) {
    for (const select of tab.panel.querySelectorAll("select.model")) {
      offerModels(select, plan, tab.kind);
    }
    tab.onPlan?.(plan);
  }
  show();
}

/** Nothing that the last client saw stays in the page. */
function startAfresh() {
  for (const node of document.querySelectorAll("section .error, select.model, datalist"))
    node.replaceChildren();
  for (const tab of tabs) tab.onClient?.();
}

async function keepPolling() {
  if (plan === null || !document.hidden) await poll();
  setTimeout(keepPolling, POLL_MS);
}

async function copyAsCurl(tab, button) {
  const command = asCurl(await tab.call());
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
for (const finder of document.querySelectorAll(".find")) mountFinder(finder);
addEventListener("hashchange", show);
byId("key").value = apiKey();
addEventListener("change", ({ target }) => target.matches("select.model") && show());
byId("key").addEventListener("input", (event) => {
  setApiKey(event.target.value.trim());
  for (const line of document.querySelectorAll(".about-key")) line.textContent = "";
  for (const tab of tabs) tab.onKey?.();
});
onSubmit(byId("key-form"), poll);
const showUnsaved = () => (byId("unsaved").hidden = !hasUnsaved());
addEventListener("unsavedchange", showUnsaved);
showUnsaved();
show();
keepPolling();
