// The pictures of chats. A photo would fill local storage, so each is a Blob in IndexedDB, and a
// chat holds only its `{id, name}`. One that the browser refuses to store lasts as long as the page.

import { element } from "./dom.js";
import { holdUnsaved, newId } from "./storage.js";

const TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];
// Every turn sends a chat's pictures again. A request may have 32 of this size.
const MAX_BYTES = 4 * 2 ** 20;
const MAX_PIXELS = 13e6;
const QUALITIES = [0.92, 0.7, 0.4];
const PREVIEW_PX = 640;

const unsaved = new Map(); // by id
let database = null;

function openDatabase() {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("fleetserve");
    opening.onupgradeneeded = () => opening.result.createObjectStore("pictures");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
}

/** The result of the request that `ask(store)` makes, once it is committed. */
async function transact(mode, ask) {
  database ??= openDatabase();
  const transaction = (await database).transaction("pictures", mode);
  const request = ask(transaction.objectStore("pictures"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Stores a file, and returns its `{id, name}`. Throws if it is no picture. */
export async function add(file) {
  const [id, blob] = [newId(), await sendable(file)];
  await transact("readwrite", (store) => store.put(blob, id)).catch(() => {
    unsaved.set(id, blob);
    holdUnsaved(id, true);
  });
  return { id, name: file.name };
}

export function erase(id) {
  if (unsaved.delete(id)) holdUnsaved(id, false);
  else transact("readwrite", (store) => store.delete(id)).catch(() => {}); // storage is off
}

/** Undefined if the browser no longer has it. */
async function blobOf(id) {
  return unsaved.get(id) ?? transact("readonly", (store) => store.get(id)).catch(() => undefined);
}

/** A turn's `content` as the API takes it, without the pictures that show as lost. */
export async function contentOf({ content, pictures = [] }) {
  const blobs = (await Promise.all(pictures.map(({ id }) => blobOf(id)))).filter(Boolean);
  if (blobs.length === 0) return content;
  const urls = await Promise.all(blobs.map(dataUrl));
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return content ? [...parts, { type: "text", text: content }] : parts;
}

/** On a canvas, so that the page's policy need allow no `blob:` or `data:` URL. */
export function preview({ id, name }) {
  const node = Object.assign(element("span", "picture"), { title: name });
  blobOf(id)
    .then((blob) => createImageBitmap(blob))
    .then((bitmap) => {
      const canvas = drawn(bitmap, PREVIEW_PX / Math.max(bitmap.width, bitmap.height));
      node.append(Object.assign(canvas, { role: "img", ariaLabel: name }));
      node.dispatchEvent(new Event("picturedrawn", { bubbles: true }));
    })
    .catch(() => node.append(`“${name}” is no longer stored, so the model does not see it.`));
  return node;
}

/** Decoding is slow, so a list that has not changed is left alone. */
export function drawPictures(parent, list, nodeOf = preview) {
  const ids = list.map(({ id }) => id).join();
  if ((parent.dataset.ids ?? "") === ids) return;
  parent.dataset.ids = ids;
  parent.replaceChildren(...list.map(nodeOf));
}

/** The file as it is, or a JPEG if it is large or in a format that only the browser reads. */
async function sendable(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    const remedy = "Use a JPEG, PNG, WebP or GIF file.";
    throw new Error(`“${file.name}” is no picture that this browser can read. ${remedy}`);
  });
  const pixels = bitmap.width * bitmap.height;
  if (TYPES.includes(file.type) && file.size <= MAX_BYTES && pixels <= MAX_PIXELS) {
    bitmap.close();
    return new Blob([await file.arrayBuffer()], { type: file.type }); // the file may go
  }
  const canvas = drawn(bitmap, Math.sqrt(MAX_PIXELS / pixels));
  for (const quality of QUALITIES) {
    const blob = await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", quality));
    if (blob?.size <= MAX_BYTES) return blob;
  }
  throw new Error(`“${file.name}” is too large for this browser to scale down.`);
}

/** On white, as the model sees it, and never enlarged. The bitmap is used up. */
function drawn(bitmap, scale) {
  const scaled = (side) => Math.max(1, Math.round(side * Math.min(1, scale)));
  const [width, height] = [scaled(bitmap.width), scaled(bitmap.height)];
  const canvas = Object.assign(element("canvas"), { width, height });
  const pen = Object.assign(canvas.getContext("2d"), {
    fillStyle: "white",
    imageSmoothingQuality: "high",
  });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return canvas;
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
