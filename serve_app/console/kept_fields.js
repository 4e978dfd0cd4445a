// Keeps what is typed into a tab's fields. A browser tab gets its own text back after a reload,
// and a new one starts from the latest.

import { ownName } from "./client.js";
import * as storage from "./storage.js";

export function keep(name, value) {
  storage.session.set(ownName(name), value);
  storage.put(ownName(name), value);
}

/** The client's own, or else what was kept while the fleet had no keys. */
export function kept(name) {
  const read = (each) => storage.session.get(each) ?? storage.get(each);
  return read(ownName(name)) ?? read(name);
}

/** Returns the function that fills the fields with what is kept. */
export function keepFields(panel) {
  const fields = [...panel.querySelectorAll("[name]:is(input:not([type=file]), textarea, select)")];
  const nameOf = (field) => `field ${panel.id} ${field.name}`;
  for (const field of fields)
    field.addEventListener("input", () => keep(nameOf(field), field.value));
  return () => {
    for (const field of fields) {
      if (field.matches(".model")) field.dataset.wanted = kept(nameOf(field)) ?? "";
      else field.value = kept(nameOf(field)) ?? field.defaultValue ?? field.options[0].value;
    }
  };
}
