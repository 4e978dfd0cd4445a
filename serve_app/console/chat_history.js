// The Chat tab's list of chats, and of those that were deleted and can still be restored.

import * as store from "./chat_store.js";
import { download, element, update } from "./dom.js";
import { contentOf } from "./pictures.js";

const TITLE_CHARS = 100;

const shelfOf = (chat) => (chat.deletedAt ? "deleted" : "kept");
const listed = () => store.chats().filter((chat) => chat.title);

/** Returns the function that draws it. `onDelete` and `onOpen` take a chat's id. */
export function mountHistory(panel, { onOpen, onDelete, onErase }) {
  const part = (name) => panel.querySelector(`.${name}`);
  const actions = {
    open: onOpen,
    delete(id) {
      store.put(id, "deletedAt", Date.now());
      part("deleted").open = true;
      onDelete(id);
    },
    restore(id) {
      store.remove(id, "deletedAt");
      onOpen(id);
    },
    erase() {
      const doomed = listed().filter((chat) => chat.deletedAt && !store.isLeased(chat));
      if (!confirm(`Erase the deleted chats (${doomed.length})? This cannot be undone.`)) return;
      for (const { id } of doomed) store.erase(id);
      onErase();
    },
    download: downloadChats,
  };
  part("chats").addEventListener("click", ({ target, detail: clicks }) => {
    // A double click's second half would land on the row that has moved up.
    if (clicks < 2) actions[target.dataset.action]?.(target.dataset.id);
  });

  return (openId) => {
    const { kept = [], deleted = [] } = Object.groupBy(listed(), shelfOf);
    update(part("history"), ...kept.map((chat) => keptRow(chat, openId)));
    update(part("bin"), ...deleted.sort((a, b) => b.deletedAt - a.deletedAt).map(deletedRow));
    part("deleted").hidden = deleted.length === 0;
    part("download").hidden = kept.length === 0;
  };
}

const titleOf = (chat) => chat.title.slice(0, TITLE_CHARS);

function button(action, { id }, text, attributes) {
  const node = Object.assign(element("button", "", text), attributes);
  Object.assign(node.dataset, { action, id });
  return node;
}

function keptRow(chat, openId) {
  const open = button("open", chat, titleOf(chat), { ariaCurrent: String(chat.id === openId) });
  return element(
    "li",
    "",
    open,
    button("delete", chat, "×", { ariaLabel: `Delete ${titleOf(chat)}` }),
  );
}

function deletedRow(chat) {
  const undo = button("restore", chat, "Undo", { ariaLabel: `Undo deleting ${titleOf(chat)}` });
  return element("li", "", element("span", "muted", titleOf(chat)), undo);
}

async function exported({ settings, turns, drafts, attached }) {
  const message = async (turn) => ({
    role: turn.role,
    content: await contentOf(turn),
    ...(turn.reasoning && { reasoning: turn.reasoning }),
  });
  const unsent = await contentOf({ content: "", pictures: attached });
  return {
    settings,
    messages: await Promise.all(turns.map(message)),
    drafts: [...drafts.values(), ...(unsent ? [unsent] : [])],
  };
}

async function downloadChats() {
  const kept = listed().filter((chat) => !chat.deletedAt);
  const text = JSON.stringify(await Promise.all(kept.map(exported)), null, 2);
  download("fleetserve-chats.json", new Blob([text], { type: "application/json" }));
}
