// The Chat tab, on /v1/chat/completions. chat_store.js describes a chat.

import { stream } from "./api.js";
import * as store from "./chat_store.js";
import { Activity, duration, element, numbersOf, onSubmit, update } from "./dom.js";
import { markdown } from "./markdown.js";

const OPEN_CHAT = "fleetserve open chat"; // in session storage, so each browser tab has its own
const NEAR_END_PX = 60;
const STORE_EVERY_MS = 500; // while a reply streams

const newChat = () => ({ id: store.newId(), turns: [] });

export function mount(panel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const [composer, settings, log] = ["composer", "settings", "turns"].map(part);
  const { message, resume } = composer.elements;
  const activity = new Activity(panel, composer);
  let chat = null;
  let storeReply = null; // while one streams

  /** Asks for a reply to `turns`, or for more of it if they end with one. */
  function callFor(turns) {
    const system = settings.elements.system.value;
    const said = turns.filter((turn, index) => turn.content || index < turns.length - 1);
    const body = {
      model: part("model").value,
      messages: [
        ...(system.trim() ? [{ role: "system", content: system }] : []),
        ...said.map(({ role, content }) => ({ role, content })),
      ],
      ...numbersOf(settings),
      ...(said.at(-1).role === "assistant" && { continue_final_message: true }),
      stream: true,
      stream_options: { include_usage: true },
    };
    return { path: "v1/chat/completions", body };
  }

  /** The next request if a message is typed, and otherwise the one for the last reply. */
  function call() {
    if (!message.value.trim() && chat.turns.length) return callFor(chat.turns.slice(0, -1));
    return callFor([...chat.turns, { role: "user", content: message.value.trim() || "Hello!" }]);
  }

  async function fillLastReply() {
    const [own, exchange, reply] = [chat, chat.turns.slice(-2), chat.turns.at(-1)];
    const chosen = { ...Object.fromEntries(new FormData(settings)), model: part("model").value };
    let storedMs = 0;
    const keep = (storeReply = () => {
      storedMs = performance.now();
      try {
        if (own.turns.length) store.putTurns(own.id, exchange, chosen);
      } catch {
        part("error").textContent = "The browser has no room to keep this chat. Delete older ones.";
      }
    });
    if (!reply.content) reply.reasoning = ""; // half a thought cannot be continued
    const request = callFor(own.turns);
    const running = activity.run((signal) =>
      receive(stream(request, signal), request.body.max_tokens, reply, () => {
        if (performance.now() - storedMs > STORE_EVERY_MS) keep();
        if (own === chat) follow(reply);
      }),
    );
    keep();
    draw();
    await running;
    storeReply = null;
    if (reply.content || reply.reasoning || reply.finished) keep();
    else if (own.turns.length) {
      own.turns.splice(-2);
      store.removeTurns(own.id, exchange);
      if (own === chat) message.value ||= exchange[0].content;
    }
    catchUp();
  }

  /** Takes in the turns that another browser tab has added. */
  function catchUp() {
    const stored = store.storedChat(chat.id);
    if (!activity.busy && stored && stored.turns.length >= chat.turns.length) chat = stored;
    draw();
  }

  function follow(reply) {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
    fillTurn(log.lastElementChild, reply);
    if (atEnd) log.scrollTop = log.scrollHeight;
  }

  function open(other) {
    activity.stop();
    chat = other;
    sessionStorage.setItem(OPEN_CHAT, chat.id);
    for (const field of settings.elements) field.value = chat.settings?.[field.name] ?? field.value;
    selectModel();
    part("error").textContent = "";
    log.replaceChildren();
    draw();
    message.focus();
  }

  /** The chat's own, if the fleet has it. */
  function selectModel() {
    const own = [...part("model").options].find(({ value }) => value === chat.settings?.model);
    if (own) own.selected = true;
  }

  function historyRow(stored) {
    const title = element("button", "", stored.turns[0].content);
    const remove = element("button", "", "×");
    title.ariaCurrent = String(stored.id === chat.id);
    title.addEventListener("click", () => open(stored.id === chat.id ? chat : stored));
    remove.ariaLabel = `Delete ${stored.turns[0].content}`;
    remove.addEventListener("click", () => {
      store.removeTurns(stored.id);
      if (stored.id === chat.id) {
        chat.turns.length = 0; // so that a reply on its way does not store it again
        open(newChat());
      } else draw();
      message.focus();
    });
    return element("li", "", title, remove);
  }

  function draw() {
    // Elements are kept, so reasoning that was unfolded stays so.
    while (log.children.length > chat.turns.length) log.lastChild.remove();
    chat.turns.forEach((turn, at) => fillTurn(log.children[at] ?? log.appendChild(turnNode(turn)), turn));
    log.ariaBusy = String(activity.busy);
    log.scrollTop = log.scrollHeight;
    resume.hidden = activity.busy || (chat.turns.at(-1)?.finished ?? true);
    part("history").replaceChildren(...store.storedChats().map(historyRow));
  }

  onSubmit(composer, () => {
    if (activity.busy || !message.value.trim() || !settings.reportValidity()) return;
    catchUp();
    chat.turns.push(
      { id: store.newId(), role: "user", content: message.value.trim() },
      { id: store.newId(), role: "assistant", content: "", reasoning: "", finished: false },
    );
    message.value = "";
    message.focus();
    fillLastReply();
  });
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  resume.addEventListener("click", () => {
    if (!settings.reportValidity()) return;
    message.focus();
    fillLastReply();
  });
  part("new").addEventListener("click", () => open(newChat()));
  addEventListener("pagehide", () => storeReply?.());
  store.onChangeElsewhere(catchUp);
  open(store.storedChat(sessionStorage.getItem(OPEN_CHAT)) ?? newChat());

  let hasModels = false;
  function onPlan() {
    if (!hasModels && !document.body.dataset.model) selectModel();
    hasModels = true;
  }
  return { call, onPlan };
}

/** Adds the stream's text to `reply`, and calls `onChange` after each frame. */
async function receive(frames, maxTokens, reply, onChange) {
  const startedMs = performance.now();
  let firstMs = null;
  for await (const { choices, usage } of frames) {
    const { delta = {}, finish_reason: finishReason } = choices[0] ?? {};
    reply.content += delta.content ?? "";
    reply.reasoning += delta.reasoning_content ?? "";
    reply.finished ||= finishReason === "stop";
    if (firstMs === null && (delta.content || delta.reasoning_content)) {
      firstMs = performance.now();
      reply.timing = `First token in ${duration(firstMs - startedMs)}`;
    }
    if (usage && firstMs !== null) {
      const rate = (1000 * usage.completion_tokens) / (performance.now() - startedMs);
      reply.timing += ` · ${usage.completion_tokens} tokens · ${rate.toFixed(1)} tokens/s`;
      if (!reply.finished) {
        const isAsked = usage.completion_tokens === maxTokens;
        const limit = isAsked ? "“Max tokens”" : "the model's limit of context or output";
        reply.timing += ` · Stopped at ${limit}`;
      }
    }
    onChange();
  }
}

function turnNode({ role }) {
  const summary = element("summary", "", "Reasoning");
  const reasoning = element("details", "muted", summary, element("p", "reasoning text"));
  const [content, timing] = [element("div", "content"), element("p", "timing muted")];
  return element("div", `turn ${role}`, reasoning, content, timing);
}

function fillTurn(node, turn) {
  node.querySelector("details").hidden = !turn.reasoning;
  const part = (name) => node.querySelector(`.${name}`);
  update(part("reasoning"), turn.reasoning ?? "");
  update(part("content"), ...(turn.role === "user" ? [turn.content] : markdown(turn.content)));
  update(part("timing"), turn.timing ?? "");
}
