// The pictures that wait above the message box. They are pasted, dropped or picked, and are stored
// with their chat at once.

import * as store from "./chat_store.js";
import { element, onDropFiles } from "./dom.js";
import * as pictures from "./pictures.js";

/** `onChange(chatId, error)` is called when one has been added, refused or removed. */
export function mountAttachments(panel, openChatId, onChange) {
  const [tray, picker] = [".attached", "input[type=file]"].map((s) => panel.querySelector(s));
  let adding = Promise.resolve();

  function add(files) {
    const chatId = openChatId();
    adding = adding.then(async () => {
      const refusals = [];
      for (const file of files) {
        try {
          const picture = await pictures.add(file);
          store.markUsed(chatId);
          store.attach(chatId, picture);
        } catch (error) {
          refusals.push(error.message);
        }
        onChange(chatId, refusals.length ? new Error(refusals.join(" ")) : undefined);
      }
    });
  }

  function row(picture) {
    const remove = element("button", "", "×");
    remove.ariaLabel = `Remove ${picture.name}`;
    remove.addEventListener("click", () => {
      store.detach(openChatId(), picture);
      pictures.erase(picture.id);
      onChange(openChatId());
    });
    return element("li", "", pictures.preview(picture), remove);
  }

  onDropFiles(panel, add);
  panel.querySelector(".attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    add([...picker.files]);
    picker.value = "";
  });
  panel.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // A word processor or a spreadsheet copies a picture of the text along with it.
    const isText = types.includes("text/html") && event.clipboardData.getData("text").trim();
    if (files.length === 0 || isText) return;
    event.preventDefault();
    add([...files]);
  });

  const draw = (chat) => pictures.drawPictures(tray, chat.attached, row);
  return { draw, added: () => adding };
}
