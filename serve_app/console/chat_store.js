// The chats in local storage, newest first. A chat is `{id, turns, settings}`, and a turn is a
// message with its `id` and, for a reply, its `reasoning`, its `timing` line and whether it is
// `finished`. Chats of earlier releases have no settings, and their turns no ids.
//
// Several browser tabs may share a chat, so each change reads what is stored and writes only its
// own turns.

const STORE = "fleetserve chats";
const CHATS_KEPT = 50;

export const newId = () => Math.random().toString(36).slice(2);

export function storedChats() {
  const withIds = (turns) => turns.map((turn, index) => ({ id: index, ...turn }));
  const chats = JSON.parse(localStorage.getItem(STORE) ?? "[]");
  return chats.map((chat) => ({ ...chat, turns: withIds(chat.turns) }));
}

export const storedChat = (id) => storedChats().find((chat) => chat.id === id);

/** Adds the turns to the chat, or replaces those with their ids. Throws if there is no room. */
export function putTurns(id, turns, settings) {
  const merged = new Map([...(storedChat(id)?.turns ?? []), ...turns].map((t) => [t.id, t]));
  write({ id, turns: [...merged.values()], settings });
}

/** Without `turns`, the whole chat. */
export function removeTurns(id, turns) {
  const chat = storedChat(id) ?? { id, turns: [] };
  const stays = (turn) => turns && turns.every((removed) => removed.id !== turn.id);
  write({ ...chat, turns: chat.turns.filter(stays) });
}

/** Calls back when another browser tab changes any chat. */
export function onChangeElsewhere(handle) {
  addEventListener("storage", ({ key }) => key === STORE && handle());
}

function write(chat) {
  const others = storedChats().filter(({ id }) => id !== chat.id);
  const chats = chat.turns.length ? [chat, ...others] : others;
  localStorage.setItem(STORE, JSON.stringify(chats.slice(0, CHATS_KEPT)));
}
