// The Chat tab, on /v1/chat/completions. Every change goes to chat_store.js first, and the tab is
// drawn from there, so what is on the screen is stored.

import { mountAttachments } from "./chat_attachments.js";
import { Draft } from "./chat_draft.js";
import { mountHistory } from "./chat_history.js";
import { Reply } from "./chat_reply.js";
import * as store from "./chat_store.js";
import { drawTurns } from "./chat_turns.js";
import { maySee, ownName } from "./client.js";
import { numbersOf, onEscape, onSubmit, showError, showRunning, update } from "./dom.js";
import { contentOf } from "./pictures.js";
import { newId, onChangeElsewhere, session } from "./storage.js";

const NEAR_END_PX = 60;

export function mount(panel, pageModel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const [composer, settings, log, model] = ["composer", "settings", "turns", "model"].map(part);
  const { message, resume, stop } = composer.elements;
  const draft = new Draft(message);
  const replies = new Map(); // that this browser tab streams, by chat
  const errors = new Map(); // of the last request, by chat
  const openChatName = () => ownName(`open chat ${pageModel}`.trim());
  const isStreaming = () => replies.has(chat.id) || store.isLeased(chat);
  let chat = store.chatWithId(newId());
  let followsEnd = true;

  const attachments = mountAttachments(
    panel,
    () => chat.id,
    (id, error) => {
      errors.set(id, error);
      draw();
      message.focus();
    },
  );
  const drawHistory = mountHistory(panel, {
    onOpen(id) {
      open(id);
      message.focus();
    },
    onDelete(id) {
      replies.get(id)?.stop();
      if (id === chat.id) open(newId());
      else draw();
      const undo = part("bin").querySelector("button");
      undo.focus();
      undo.scrollIntoView({ block: "nearest" });
    },
    onErase: () => open(chat.deletedAt ? newId() : chat.id),
  });

  /** Asks for a reply to `turns`, or for more of it if they end with one. */
  async function callFor(turns) {
    const system = settings.elements.system.value;
    // Of several replies to one message, the model sees the last.
    const said = turns.filter(
      (turn, at) => turn.role === "user" || turns[at + 1]?.role !== "assistant",
    );
    if (said.at(-1).role === "assistant" && !said.at(-1).content) said.pop();
    const sent = async (turn) => ({ role: turn.role, content: await contentOf(turn) });
    const body = {
      model: model.value,
      messages: [
        ...(system.trim() ? [{ role: "system", content: system }] : []),
        ...(await Promise.all(said.map(sent))),
      ],
      ...numbersOf(settings),
      ...(said.at(-1)?.role === "assistant" && { continue_final_message: true }),
      stream: true,
      stream_options: { include_usage: true },
    };
    return { path: "v1/chat/completions", body };
  }

  /** The next request if a message is typed, and otherwise the one for the last reply. */
  function call() {
    const asked = chat.turns.slice(0, chat.turns.findLastIndex(({ role }) => role === "user") + 1);
    if (!typed() && asked.length) return callFor(asked);
    return callFor([...chat.turns, typed() ?? { role: "user", content: "Hello!" }]);
  }

  /** The message that is ready to send, if any. */
  function typed() {
    const [content, pictures] = [message.value.trim(), chat.attached];
    if (pictures.length) return { role: "user", content, pictures };
    return content ? { role: "user", content } : null;
  }

  async function answer(turns) {
    const [{ id }, last] = [chat, turns.at(-1)];
    const reply = new Reply(id, last.at, last.role === "assistant" ? last : null, draw);
    replies.set(id, reply);
    errors.delete(id);
    store.markUsed(id);
    store.put(id, "setting model", model.value);
    followsEnd = true;
    draw();
    message.focus();
    try {
      await reply.receive(callFor(turns));
    } catch (error) {
      if (!reply.isStopped) errors.set(id, error);
      // A reload also ends a request, as a network error. That message stays in the chat.
      if (reply.isStopped || error.cause !== "network") takeBackIfUnanswered(id, last.at);
    }
    replies.delete(id);
    draw();
  }

  function takeBackIfUnanswered(id, at) {
    const [asked, ...answers] = store.chatWithId(id).turns.filter((turn) => turn.at === at);
    if (asked?.role !== "user" || answers.some((turn) => turn.content || turn.reasoning)) return;
    draft.giveBack(id, asked.content);
    for (const picture of asked.pictures) store.attach(id, picture);
    store.remove(id, ...[asked, ...answers].map((turn) => `turn ${turn.id}`));
  }

  function open(id) {
    chat = store.chatWithId(id);
    if (!maySee(chat.owner)) return open(newId());
    draft.open(chat);
    log.replaceChildren();
    followsEnd = true;
    session.set(openChatName(), id);
    draw();
  }

  /** It starts with the settings of the chat that was open. */
  function openNew() {
    const [id, inherited] = [newId(), Object.entries(chat.settings)];
    if (inherited.length) store.markUsed(id);
    for (const [name, value] of inherited) store.put(id, `setting ${name}`, value);
    open(id);
  }

  function draw() {
    chat = store.chatWithId(chat.id);
    if (!maySee(chat.owner)) return open(newId());
    drawHistory(chat.id);
    attachments.draw(chat);
    for (const field of settings.elements) {
      const value = chat.settings[field.name] ?? field.defaultValue;
      if (field.value !== value) field.value = value;
    }
    const own = [...model.options].find(({ value }) => value === chat.settings.model);
    if (own) own.selected = true;

    drawTurns(log, chat.turns);
    const last = chat.turns.at(-1);
    log.ariaBusy = String(isStreaming());
    showRunning(composer, isStreaming(), replies.has(chat.id));
    resume.hidden = isStreaming() || !last || Boolean(last.finished);
    showError(part("error"), errors.get(chat.id));
    update(part("remark"), ...remarks());
    keepAtEnd();
  }

  function remarks() {
    return [
      chat.deletedAt && "This chat was deleted in another browser tab. Writing in it restores it. ",
      isStreaming() && !replies.has(chat.id) && "Another browser tab is receiving this reply.",
    ].filter(Boolean);
  }

  function keepAtEnd() {
    if (followsEnd) log.scrollTop = log.scrollHeight;
  }

  function mayAsk() {
    draw();
    return !isStreaming() && settings.reportValidity();
  }

  onSubmit(composer, async () => {
    await attachments.added();
    if (!typed() || !mayAsk()) return;
    const at = Math.max(Date.now(), (chat.turns.at(-1)?.at ?? 0) + 1);
    const turn = { at, ...typed() };
    store.put(chat.id, `turn ${newId()}`, turn);
    store.detach(chat.id, ...chat.attached);
    message.value = "";
    draft.save();
    answer([...chat.turns, turn]);
  });
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  panel.addEventListener("input", ({ target }) => {
    if (target.type === "file") return;
    store.markUsed(chat.id);
    if (target === message) draft.save();
    else store.put(chat.id, `setting ${target.name}`, target.value);
    if (target.name === "system") store.put(chat.id, "hasOwnPrompt", true);
    draw();
  });
  resume.addEventListener("click", () => mayAsk() && !resume.hidden && answer(chat.turns));
  stop.addEventListener("click", () => replies.get(chat.id)?.stop());
  onEscape(panel, () => replies.get(chat.id)?.stop());
  part("new").addEventListener("click", () => {
    if (chat.title) openNew();
    message.focus();
  });
  log.addEventListener("scroll", () => {
    followsEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  });
  log.addEventListener("picturedrawn", keepAtEnd);
  new ResizeObserver(keepAtEnd).observe(log);
  onChangeElsewhere(() => {
    draw();
    if (!draft.isTaken(chat)) return;
    store.markUsed(chat.id);
    draft.save();
  });
  store.eraseExpired();

  return {
    call,
    onPlan: draw, // also ends the wait for a browser tab that has crashed
    onKey: () => errors.clear(),
    onClient: () => open(String(session.get(openChatName()) ?? newId())),
    onShow: () =>
      document.activeElement === document.body && message.focus({ preventScroll: true }),
    hasStored: () => store.chats().some((each) => each.title),
  };
}
