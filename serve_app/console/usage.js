// The Fleet tab's plot of usage: a bar for each of the last days, split by model or by client.

import { send } from "./api.js";
import { element, update } from "./dom.js";

const REFRESH_MS = 15000;
const DAY_MS = 86400000;
const MEASURES = {
  tokens: (row) => row.prompt_tokens + row.completion_tokens,
  requests: (row) => row.requests,
  "audio seconds": (row) => row.audio_seconds,
};
const OTHERS = Symbol("those for which there is no colour left");

const brief = new Intl.NumberFormat(undefined, { notation: "compact" }).format;
const sum = (numbers) => [...numbers].reduce((total, number) => total + number, 0);
const labelOf = (name) => (name === OTHERS ? "Others" : (name ?? "No name"));

/** `colourOf` gives the colour of a model's card, if it has one. */
export function mountUsage(card, colours, colourOf) {
  const part = (name) => card.querySelector(`.${name}`);
  let usage = null;
  let askedAt = -Infinity;

  async function refresh() {
    if (!card.checkVisibility() || performance.now() - askedAt < REFRESH_MS) return;
    const turn = (askedAt = performance.now());
    const answer = await send({ path: "usage" }).catch(() => usage); // the frame shows the cause
    if (turn !== askedAt) return;
    usage = answer;
    draw();
  }

  function clear() {
    [usage, askedAt] = [null, -Infinity];
    draw();
  }

  function draw() {
    part("split-by").hidden = !usage?.clients;
    const measure = part("measure").value;
    const key = usage?.clients ? part("split-by").value : "model";
    const series = seriesOf(usage?.days ?? [], key, MEASURES[measure], colours.length);
    paint(series, colours, key === "model" ? colourOf : () => null);
    part("plot").dataset.empty =
      usage?.days === null ? "This fleet has no store to keep its usage." : `No ${measure} yet.`;
    update(part("plot"), ...(series.length ? plot(series, daysOf(usage), measure) : []));
    update(part("legend"), ...series.map(legendEntry));
  }

  card.addEventListener("change", draw);
  return { refresh, clear };
}

/** The largest first, each with its amount by day. */
function seriesOf(rows, key, amountOf, most) {
  const used = rows.filter((row) => amountOf(row) > 0);
  const groups = [...Map.groupBy(used, (row) => row[key])];
  groups.sort(([, a], [, b]) => sum(b.map(amountOf)) - sum(a.map(amountOf)));
  if (groups.length > most) {
    groups.push([OTHERS, groups.splice(most - 1).flatMap(([, own]) => own)]);
  }
  return groups.map(([name, own]) => {
    const byDay = new Map();
    for (const row of own) byDay.set(row.day, (byDay.get(row.day) ?? 0) + amountOf(row));
    return { name, label: labelOf(name), byDay };
  });
}

/** Each gets a colour of its own: the one that it has elsewhere, unless a larger one has that. */
function paint(series, colours, colourOf) {
  const free = new Set(colours);
  for (const each of series) if (free.delete(colourOf(each.name))) each.colour = colourOf(each.name);
  const rest = [...free];
  for (const each of series) each.colour ??= rest.shift();
}

function daysOf({ since, until }) {
  const length = 1 + (Date.parse(until) - Date.parse(since)) / DAY_MS;
  const dayAt = (_, index) => new Date(Date.parse(since) + index * DAY_MS).toISOString();
  return Array.from({ length }, dayAt).map((time) => time.slice(0, 10));
}

function plot(series, days, measure) {
  const totalOn = (day) => sum(series.map(({ byDay }) => byDay.get(day) ?? 0));
  const top = Math.max(...days.map(totalOn));
  const columns = days.map((day) => {
    const used = series.filter(({ byDay }) => byDay.has(day));
    const segments = used.map(({ colour, byDay }) => {
      const segment = element("span", colour);
      segment.style.height = `${(100 * byDay.get(day)) / top}%`;
      return segment;
    });
    const lines = used.map(({ label, byDay }) => `${label}: ${byDay.get(day).toLocaleString()}`);
    const title = [`${day}: ${totalOn(day).toLocaleString()} ${measure}`, ...lines].join("\n");
    return Object.assign(element("div", "day", ...segments), { title, role: "img" });
  });
  const ends = [days[0], `${days.at(-1)} (UTC)`].map((text) => element("span", "", text));
  return [
    element("p", "muted", `${brief(top)} ${measure} a day`),
    element("div", "days", ...columns),
    element("p", "ends muted", ...ends),
  ];
}

function legendEntry({ label, colour, byDay }) {
  const total = element("span", "muted", brief(sum(byDay.values())));
  return element("li", `dot ${colour}`, label, " ", total);
}
