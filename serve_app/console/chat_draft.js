// The message that is typed and not yet sent. Each browser tab has its own, in session storage, and
// puts a copy in the chat. A tab with none shows the chat's latest, and takes it over on an edit.

import * as store from "./chat_store.js";
import { newId, session } from "./storage.js";

const PAGE = newId(); // not kept over a reload, since a duplicated tab gets the same session storage

export class Draft {
  #chatId = null;
  #source = PAGE; // the page whose draft is in the box

  constructor(box) {
    this.box = box;
  }

  open({ id, drafts }) {
    const own = session.get(`draft ${id}`);
    [this.#chatId, this.#source] = [id, own?.page ?? [...drafts.keys()].at(-1) ?? PAGE];
    this.box.value = own?.text ?? drafts.get(this.#source) ?? "";
    if (own) this.save();
  }

  save() {
    write(this.#chatId, this.box.value, this.#source);
    this.#source = PAGE;
  }

  /** Whether another tab has taken over or erased what this one still holds. */
  isTaken({ drafts }) {
    return this.#source === PAGE && this.box.value !== "" && !drafts.has(PAGE);
  }

  /** Puts a message that got no reply back, before whatever was typed since. */
  giveBack(chatId, message) {
    const joined = (typed) => (typed ? `${message}\n\n${typed}` : message);
    if (chatId === this.#chatId) {
      this.box.value = joined(this.box.value);
      return this.save();
    }
    const own = session.get(`draft ${chatId}`);
    write(chatId, joined(own?.text), own?.page ?? PAGE);
  }
}

function write(chatId, text, replacedPage) {
  if (text) {
    session.set(`draft ${chatId}`, { page: PAGE, text });
    store.put(chatId, `draft ${PAGE}`, text);
  } else session.remove(`draft ${chatId}`);
  if (!text || replacedPage !== PAGE) store.remove(chatId, `draft ${replacedPage}`);
}
