// What the console keeps in the browser: JSON values by name. Browser tabs share local storage
// with no lock, so a value is small and written whole, and none is read, changed and written back.
//
// A value that local storage refuses is "unsaved". It waits in memory and, to outlive a reload, in
// session storage, and is tried again whenever room is made.

const PREFIX = "fleetserve ";
const UNSAVED = "unsaved ";

const values = new Map();
const unsaved = new Set();
const unsavedElsewhere = new Set();
const listeners = [];

/** Undefined if it throws, as storage does when it is full or turned off. */
function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

/** Text that is not JSON is passed on as it is, so that it can still be shown. */
function parse(text) {
  return attempt(() => JSON.parse(text)) ?? text;
}

export const newId = () => Date.now().toString(36) + Math.random().toString(36).slice(2, 8);

function read(area) {
  const texts = under(PREFIX, attempt(() => Object.entries(window[area])) ?? []);
  return texts.map(([name, text]) => [name, parse(text)]);
}

/** Values of this browser tab alone. They outlive a reload. */
export const session = {
  values: new Map(read("sessionStorage")),
  get(name) {
    return this.values.get(name);
  },
  set(name, value) {
    this.values.set(name, value);
    attempt(() => sessionStorage.setItem(PREFIX + name, JSON.stringify(value)));
  },
  remove(name) {
    this.values.delete(name);
    attempt(() => sessionStorage.removeItem(PREFIX + name));
  },
};

export const get = (name) => values.get(name);
export const hasUnsaved = () => unsaved.size + unsavedElsewhere.size > 0;

/** For what another of the browser's stores has refused. */
export function holdUnsaved(id, isUnsaved) {
  unsavedElsewhere[isUnsaved ? "add" : "delete"](id);
  dispatchEvent(new Event("unsavedchange"));
}

/** The values whose names start with `prefix`, each with the rest of its name. */
export function under(prefix, entries = values) {
  const found = [...entries].filter(([name]) => name.startsWith(prefix));
  return found.map(([name, value]) => [name.slice(prefix.length), value]);
}

/** Returns whether local storage took it. */
export function put(name, value) {
  const text = JSON.stringify(value);
  values.set(name, JSON.parse(text));
  try {
    localStorage.setItem(PREFIX + name, text);
    settle(name);
  } catch {
    unsaved.add(name);
    session.set(UNSAVED + name, values.get(name));
    dispatchEvent(new Event("unsavedchange"));
  }
  return !unsaved.has(name);
}

export function remove(...names) {
  for (const name of names) {
    values.delete(name);
    attempt(() => localStorage.removeItem(PREFIX + name));
    settle(name);
  }
  saveUnsaved();
}

export const onChangeElsewhere = (handle) => listeners.push(handle);

function settle(name) {
  if (!unsaved.delete(name)) return;
  session.remove(UNSAVED + name);
  dispatchEvent(new Event("unsavedchange"));
}

function saveUnsaved() {
  for (const name of [...unsaved]) put(name, values.get(name));
}

function load() {
  values.clear();
  for (const [name, value] of read("localStorage")) values.set(name, value);
  for (const [name, value] of under(UNSAVED, session.values)) put(name, value);
  for (const handle of listeners) handle();
}

addEventListener("storage", ({ key }) => {
  if (key === null) return load(); // it was cleared
  if (!key.startsWith(PREFIX)) return;
  // Not the event's own value, which a later write of this tab may have replaced.
  const [name, text] = [key.slice(PREFIX.length), localStorage.getItem(key)];
  if (text !== null) {
    values.set(name, parse(text));
    settle(name);
  } else {
    if (!unsaved.has(name)) values.delete(name);
    saveUnsaved();
  }
  for (const handle of listeners) handle();
});
addEventListener("pageshow", ({ persisted }) => persisted && load()); // it missed the events
addEventListener("beforeunload", (event) => hasUnsaved() && event.preventDefault());
load();
