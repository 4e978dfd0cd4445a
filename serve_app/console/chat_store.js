// The chats. Each field of a chat is a value of its own in storage, named `chat ID FIELD`, so a
// browser tab never writes over what another has added. The fields are:
//
//   turn ID       `{at, role, content}`; a reply has its message's `at`, and `reasoning`, `timing`,
//                 `finished` and, while it streams, `leaseUntil`. A message may have `pictures`
//   attached ID   the name of a picture that is not yet sent; see pictures.js
//   draft ID      the unsent message of one browser tab
//   setting NAME  a field of the settings form, or the model
//   owner, usedAt, deletedAt, hasOwnPrompt
//
// This is format 3. Formats 1 and 2 are one list of chats, in the value `chats`. It is upgraded as
// it is read and lies under the fields, so it needs no room to migrate, and a damaged one stays.

import { maySee, owner } from "./client.js";
import { erase as erasePicture } from "./pictures.js";
import * as storage from "./storage.js";

const OLD_LIST = "chats";
const DELETED_KEPT_MS = 7 * 24 * 3600 * 1000;

const nameOf = (id, field) => `chat ${id} ${field}`;
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? ""));

/** The client's chats, last used first. */
export function chats() {
  return allChats().filter((chat) => maySee(chat.owner));
}

/** Whoever owns it. A chat with nothing stored is blank. */
export const chatWithId = (id) => chatOf(id, fieldsByChat().get(id) ?? []);

export const isLeased = ({ turns }) => turns.some((turn) => turn.leaseUntil > Date.now());

/** Returns whether it is saved. */
export const put = (id, field, value) => storage.put(nameOf(id, field), value);
export const remove = (id, ...fields) => storage.remove(...fields.map((each) => nameOf(id, each)));
export const attach = (id, picture) => put(id, `attached ${picture.id}`, picture.name);
export const detach = (id, ...list) => remove(id, ...list.map((each) => `attached ${each.id}`));

/** A person has added to the chat: it is theirs, the latest, and not deleted. */
export function markUsed(id) {
  if (owner() !== undefined) put(id, "owner", owner());
  put(id, "usedAt", Date.now());
  remove(id, "deletedAt");
}

export function erase(id) {
  const { attached, turns } = chatWithId(id);
  for (const each of [...attached, ...turns.flatMap((turn) => turn.pictures)])
    erasePicture(each.id);
  storage.session.remove(`draft ${id}`);
  const [all, rest] = [oldList(), oldList().filter((old) => old.id !== id)];
  if (rest.length === 0) storage.remove(OLD_LIST);
  else if (rest.length < all.length) storage.put(OLD_LIST, rest);
  remove(id, ...storage.under(nameOf(id, "")).map(([field]) => field));
}

export function eraseExpired() {
  const isExpired = ({ deletedAt }) => deletedAt < Date.now() - DELETED_KEPT_MS;
  for (const { id } of allChats().filter(isExpired)) erase(id);
}

function allChats() {
  const all = [...fieldsByChat()].map(([id, fields]) => chatOf(id, fields));
  return all.sort((a, b) => b.usedAt - a.usedAt);
}

function fieldsByChat() {
  const fields = new Map(oldList().map((old, index) => [old.id, fieldsOfOld(old, index)]));
  for (const [name, value] of storage.under("chat ")) {
    const [id, ...field] = name.split(" ");
    if (!fields.has(id)) fields.set(id, new Map());
    fields.get(id).set(field.join(" "), value);
  }
  return fields;
}

function chatOf(id, fields) {
  const { owner, usedAt, deletedAt, hasOwnPrompt } = Object.fromEntries(fields);
  const texts = (prefix) =>
    storage.under(prefix, fields).map(([key, value]) => [key, asText(value)]);
  const turns = storage
    .under("turn ", fields)
    .map(turnOf)
    .sort(
      (a, b) => a.at - b.at || (b.role === "user") - (a.role === "user") || (a.id < b.id ? -1 : 1),
    )
    .filter((turn, index, all) => !isContinuedBy(turn, all[index + 1]));
  const [drafts, settings] = [
    new Map(texts("draft ").sort()),
    Object.fromEntries(texts("setting ")),
  ];
  const attached = texts("attached ")
    .sort()
    .map(([id, name]) => ({ id, name }));
  const titles = [
    turns[0]?.content,
    turns[0]?.pictures[0]?.name,
    ...drafts.values(),
    attached[0]?.name,
    hasOwnPrompt && settings.system,
  ];
  const title = titles.find((text) => text && text.trim());
  const parts = { turns, drafts, attached, settings };
  return { id, owner, usedAt: Number(usedAt) || 0, deletedAt, title, ...parts };
}

/** A turn that cannot be read is shown as it is stored. */
function turnOf([id, turn]) {
  const content = typeof turn?.content === "string" ? turn.content : asText(turn);
  const [reasoning, timing] = [asText(turn?.reasoning ?? ""), asText(turn?.timing ?? "")];
  const role = turn?.role === "assistant" ? "assistant" : "user";
  const { at, finished, leaseUntil } = turn ?? {};
  const pictures = [turn?.pictures ?? []]
    .flat()
    .map((each) => ({ id: asText(each?.id ?? ""), name: asText(each?.name ?? "") }));
  const parts = { content, pictures, reasoning, timing };
  return { id, at: Number(at) || 0, role, ...parts, finished, leaseUntil };
}

/** A reply is hidden only by one that holds all of its text. */
function isContinuedBy(turn, next) {
  const holds = (part) => next[part].startsWith(turn[part]);
  return (
    turn.role === "assistant" && next?.at === turn.at && holds("content") && holds("reasoning")
  );
}

/** What cannot be read becomes a chat that shows it. */
function oldList() {
  return [storage.get(OLD_LIST) ?? []].flat().map((old, index) => {
    if (Array.isArray(old?.turns) && /^\S+$/.test(old.id ?? ""))
      return { ...old, id: String(old.id) };
    const content = `Damaged chat data, as it is stored:\n\n${asText(old)}`;
    return { id: `damaged-${index}`, turns: [{ content }] };
  });
}

/** Format 1 has `turns`. Format 2 adds `settings`, and ids that this one does not need. */
function fieldsOfOld({ turns, settings }, index) {
  const placed = turns.map((turn, at) => ({
    ...(typeof turn?.content === "string" ? turn : { content: asText(turn) }),
    at: turn?.role === "assistant" ? at - 1 : at,
  }));
  return new Map([
    ["usedAt", -index],
    ...placed.map((turn, at) => [`turn -${at}`, turn]),
    ...Object.entries(settings ?? {}).map(([name, value]) => [`setting ${name}`, value]),
  ]);
}
