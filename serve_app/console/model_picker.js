// A tab's choice of model: each model of its kind, with its adapters under it, and the routes.

import { send } from "./api.js";
import { element } from "./dom.js";

const ADAPTERS_MAX_AGE_MS = 10000;
const SEARCHABLE_FROM = 12;

let known = { client: undefined, atMs: -Infinity, cards: [] };

/** `{kind, parent}` by name. There may be hundreds, so they are read less often than the plan. */
export async function readAdapters(plan, signal) {
  const client = JSON.stringify(plan.client);
  if (client !== known.client) known = { client, atMs: -Infinity, cards: [] };
  const own = known;
  const counts = String(Object.values(plan.models).map((model) => model.adapters?.served));
  if (counts !== own.counts || performance.now() - own.atMs > ADAPTERS_MAX_AGE_MS) {
    const answer = await send({ path: "v1/models" }, signal).catch(() => null);
    if (answer) Object.assign(own, { counts, atMs: performance.now(), cards: answer.data });
  }
  const isAdapter = ({ id, parent }) => parent && !plan.models[parent]?.aliases?.includes(id);
  return new Map(own.cards.filter(isAdapter).map((card) => [card.id, card]));
}

const namesOf = (entries, kind) => Object.keys(entries).filter((n) => entries[n].kind === kind);

/**
 * The names of a kind's adapters, by base model. A client may have an adapter without its base.
 * A route is there too, with none.
 */
export function modelsOf(plan, kind) {
  const bases = [...namesOf(plan.models, kind), ...namesOf(plan.routes ?? {}, kind)];
  const models = new Map(bases.map((name) => [name, []]));
  for (const { id, parent } of [...plan.adapters.values()].filter((each) => each.kind === kind)) {
    if (!models.has(parent)) models.set(parent, []);
    models.get(parent).push(id);
  }
  return models;
}

/** `wanted` is the choice that a person made before. */
export function offerModels(select, plan, kind) {
  const byName = new Intl.Collator(undefined, { numeric: true }).compare;
  const routes = namesOf(plan.routes ?? {}, kind);
  const groups = [...modelsOf(plan, kind)].map(([base, adapters]) => ({
    own: base in plan.models ? [base] : [],
    label: `Adapters of ${base}`,
    grouped: adapters.sort(byName),
  }));
  groups.push({ own: [], label: "Routes", grouped: routes });
  const names = groups.flatMap(({ own, grouped }) => [...own, ...grouped]);
  if (String([...select.options].map((option) => option.value)) === String(names)) return;
  const choices = [select.value, plan.ownModel.name, select.dataset.wanted];
  const chosen = choices.find((name) => names.includes(name));
  const option = (name) => new Option(name, name, false, name === chosen);
  select.replaceChildren(
    ...groups.flatMap(({ own, label, grouped }) => {
      const group = element("optgroup", "", ...grouped.map(option));
      group.label = label;
      return [...own.map(option), ...(grouped.length ? [group] : [])];
    }),
  );
  const finder = select.parentElement.querySelector(".find");
  if (!finder) return;
  finder.hidden = names.length < SEARCHABLE_FROM;
  finder.list.replaceChildren(...names.map((name) => new Option("", name)));
}

/** A box beside a long list, which suggests the names that hold what is typed. */
export function mountFinder(finder) {
  const select = finder.parentElement.querySelector("select.model");
  finder.addEventListener("input", (event) => event.stopPropagation()); // it is no setting
  finder.addEventListener("change", () => {
    const names = [...select.options].map(({ value }) => value);
    const typed = finder.value.trim();
    const found = names.filter((name) => name.toLowerCase().includes(typed.toLowerCase()));
    if (!names.includes(typed) && found.length !== 1) return;
    [select.value, finder.value] = [names.includes(typed) ? typed : found[0], ""];
    for (const type of ["input", "change"])
      select.dispatchEvent(new Event(type, { bubbles: true }));
  });
}
