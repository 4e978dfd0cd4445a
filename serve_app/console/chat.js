// The Chat tab, on /v1/chat/completions. A chat is `{id, turns}`, and a turn is a message with,
// for a reply, its `reasoning`, its `timing` line and whether it is `finished`.

import { stream } from "./api.js";
import { Activity, duration, element, numbersOf, onSubmit } from "./dom.js";

const STORE = "fleetserve chats";
const CHATS_KEPT = 50;
const NEAR_END_PX = 60;

const storedChats = () => JSON.parse(localStorage.getItem(STORE) ?? "[]");
const newChat = () => ({ id: Math.random().toString(36).slice(2), turns: [] });

export function mount(panel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const [composer, settings, log] = ["composer", "settings", "turns"].map(part);
  const { message, resume } = composer.elements;
  const activity = new Activity(panel, composer);
  let chat = newChat();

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
    const [own, reply] = [chat, chat.turns.at(-1)];
    if (!reply.content) reply.reasoning = ""; // half a thought cannot be continued
    const running = activity.run((signal) =>
      receive(stream(callFor(own.turns), signal), reply, () => own === chat && follow(reply)),
    );
    draw();
    await running;
    if (!reply.content && !reply.reasoning && !reply.finished) {
      const [unanswered] = own.turns.splice(-2);
      if (own === chat) message.value ||= unanswered.content;
    }
    store(own);
    draw();
  }

  function follow(reply) {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
    fillTurn(log.lastElementChild, reply);
    if (atEnd) log.scrollTop = log.scrollHeight;
  }

  /** Puts a chat first in the history, or with no turns takes it out. */
  function store(changed) {
    const others = storedChats().filter(({ id }) => id !== changed.id);
    const chats = changed.turns.length ? [changed, ...others] : others;
    try {
      localStorage.setItem(STORE, JSON.stringify(chats.slice(0, CHATS_KEPT)));
    } catch {
      part("error").textContent = "The browser has no room to keep this chat. Delete older ones.";
    }
  }

  function open(other) {
    activity.stop();
    chat = other;
    part("error").textContent = "";
    log.replaceChildren();
    draw();
    message.focus();
  }

  function historyRow(stored) {
    const title = element("button", "", stored.turns[0].content);
    const remove = element("button", "", "×");
    title.ariaCurrent = String(stored.id === chat.id);
    title.addEventListener("click", () => open(stored.id === chat.id ? chat : stored));
    remove.ariaLabel = `Delete ${stored.turns[0].content}`;
    remove.addEventListener("click", () => {
      const doomed = stored.id === chat.id ? chat : stored;
      doomed.turns.length = 0; // so that a reply on its way does not store it again
      store(doomed);
      if (doomed === chat) open(newChat());
      else draw();
      message.focus();
    });
    return element("li", "", title, remove);
  }

  function draw() {
    // Elements are kept, so reasoning that was unfolded stays so.
    const nodes = chat.turns.map((turn, at) => fillTurn(log.children[at] ?? turnNode(turn), turn));
    log.replaceChildren(...nodes);
    log.ariaBusy = String(activity.busy);
    log.scrollTop = log.scrollHeight;
    resume.hidden = activity.busy || (chat.turns.at(-1)?.finished ?? true);
    part("history").replaceChildren(...storedChats().map(historyRow));
  }

  onSubmit(composer, () => {
    if (activity.busy || !message.value.trim() || !settings.reportValidity()) return;
    chat.turns.push(
      { role: "user", content: message.value.trim() },
      { role: "assistant", content: "", reasoning: "", finished: false },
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
  draw();
  return { call };
}

/** Adds the stream's text to `reply`, and calls `onChange` after each frame. */
async function receive(frames, reply, onChange) {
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
    }
    onChange();
  }
}

function turnNode({ role }) {
  const summary = element("summary", "", "Reasoning");
  const reasoning = element("details", "muted", summary, element("p", "reasoning text"));
  const [content, timing] = [element("p", "content text"), element("p", "timing muted")];
  return element("div", `turn ${role}`, reasoning, content, timing);
}

function fillTurn(node, turn) {
  node.querySelector("details").hidden = !turn.reasoning;
  for (const name of ["reasoning", "content", "timing"]) {
    node.querySelector(`.${name}`).textContent = turn[name] ?? "";
  }
  return node;
}
