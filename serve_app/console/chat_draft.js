// The message that is typed and not yet sent. Each browser tab has its own, in session storage, and
// puts a copy in the chat. A tab with none shows the chat's latest, and takes it over on an edit.

import * as store from "./chat_store.js";
import { newId, session } from "./storage.js";

const PAGE = newId(); // not kept over a reload, since a duplicated tab gets the same session storage

export class Draft {
  #chatId = null;
  #shown = null; // the stored draft, `{page, text}`, that the box was filled from or saved as

  constructor(box) {
    this.box = box;
  }

  open({ id, drafts }) {
    const [own, latest] = [session.get(`draft ${id}`), [...drafts].at(-1)];
    this.#chatId = id;
    this.#shown = own ?? (latest && { page: latest[0], text: latest[1] });
    this.box.value = this.#shown?.text ?? "";
    if (own) this.save();
  }

  save() {
    this.#shown = write(this.#chatId, this.box.value, this.#shown);
  }

  /** Whether another tab has taken over or erased what this one still holds. */
  isTaken({ drafts }) {
    return this.#shown?.page === PAGE && this.box.value !== "" && !drafts.has(PAGE);
  }

  /** Puts a message that got no reply back, before whatever was typed since. */
  giveBack(chatId, message) {
    const joined = (typed) => [message, typed].filter(Boolean).join("\n\n");
    if (chatId === this.#chatId) {
      this.box.value = joined(this.box.value);
      return this.save();
    }
    const own = session.get(`draft ${chatId}`);
    write(chatId, joined(own?.text), own);
  }
}

/** Another page's draft is `replaced` only if nothing has been added to it since. */
function write(chatId, text, replaced) {
  const own = { page: PAGE, text };
  if (text) {
    session.set(`draft ${chatId}`, own);
    store.put(chatId, `draft ${PAGE}`, text);
  } else {
    session.remove(`draft ${chatId}`);
    store.remove(chatId, `draft ${PAGE}`);
  }
  const isOthers = replaced && replaced.page !== PAGE;
  if (isOthers && store.chatWithId(chatId).drafts.get(replaced.page) === replaced.text) {
    store.remove(chatId, `draft ${replaced.page}`);
  }
  return own;
}
