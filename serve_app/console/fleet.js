// The Fleet tab: draws each answer of /plan.

import { duration, element, figures, update } from "./dom.js";
import { mountUsage } from "./usage.js";

export const PLAN = { path: "plan" };

const COLOURS = ["blue", "teal", "orange", "violet", "pink", "green", "brown", "slate"];
const GENERATING = ["chat", "gpt", "action"];
const TREND_POINTS = 40;
const SCALINGS_SHOWN = 8;
const FAULTS_SHOWN = 3;
const SVG = "http://www.w3.org/2000/svg";

const gib = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`;
const short = (number) => String(Number(number.toFixed(2)));
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const sum = (parts) => parts.reduce((total, part) => total + part.size, 0);

/** With what /plan cannot tell from a count of replicas: that requests are waiting for one. */
export function statusOf({ status, load }) {
  return (load?.in_flight > 0 && { idle: "starting", asleep: "waking" }[status]) || status;
}

export function mount(panel) {
  const part = (name) => panel.querySelector(`.${name}`);
  const trends = new Map(); // of requests per second, by model
  let colours = new Map(); // by model
  const usage = mountUsage(part("usage"), COLOURS, (name) => colours.get(name));

  function onPlan(plan) {
    const models = Object.entries(plan.models).map(([name, model], index) => {
      const past = trends.get(name) ?? [];
      trends.set(name, [...past, model.load?.requests_per_s ?? 0].slice(-TREND_POINTS));
      return { ...model, name, colour: COLOURS[index % COLOURS.length], trend: trends.get(name) };
    });
    colours = new Map(models.map(({ name, colour }) => [name, colour]));
    const unread = Object.keys(plan.failed).filter((name) => !(name in plan.models));
    const replicas = models.reduce((total, model) => total + model.replicas, 0);
    const total = count(models.length + unread.length, "model");
    const failures = Object.keys(plan.failed).length;
    const summary = [total, count(replicas, "replica"), failures && `${failures} failed`];
    update(part("summary"), summary.filter(Boolean).join(", "));
    part("dashboard").hidden = part("token").hidden = !/^https?:/.test(plan.dashboard_url);
    part("dashboard").href = `${plan.dashboard_url?.replace(/\/*(#.*)?$/, "")}/#/serve`;
    part("arrangement").hidden = Object.keys(plan.pools).length === 0;
    const bars = "cpus" in plan ? [...gpuBars(plan, models), ...hostBars(plan, models)] : [];
    update(part("devices"), ...bars);
    for (const card of panel.querySelectorAll(".for-admins")) card.hidden = !("cpus" in plan);
    update(
      part("models"),
      ...models.map((model) => modelCard(model, plan.failed[model.name], rivalsOf(model, models))),
      ...unread.map((name) => failedCard(name, plan.failed[name])),
    );
    update(part("scalings"), ...plan.scalings.slice(0, SCALINGS_SHOWN).map(scalingRow));
    panel.classList.remove("stale");
    usage.refresh();
  }

  /** The figures are from before the fleet stopped answering. */
  function onLost() {
    panel.classList.add("stale");
    for (const pill of panel.querySelectorAll(".status")) {
      Object.assign(pill, { className: "status", textContent: "unknown" });
    }
  }

  function onClient() {
    trends.clear();
    usage.clear();
    for (const name of ["summary", "devices", "models", "scalings"]) part(name).replaceChildren();
    part("dashboard").removeAttribute("href");
  }

  return { call: () => PLAN, onPlan, onLost, onClient };
}

/** The other models that take turns with this one in the same memory. */
function rivalsOf(model, models) {
  const place = ({ claim, pool }) => Object.keys(claim?.releasable ?? {}).length && (pool ?? "ram");
  const isBeside = (other) => other !== model && place(model) && place(other) === place(model);
  return models.filter(isBeside).map((other) => other.name);
}

function gpuBars(plan, models) {
  const gpus = Object.entries(plan.pools).flatMap(([name, pool]) =>
    arrange(pool, models.filter((model) => model.pool === name)).map((parts) => [pool, parts]),
  );
  return gpus.map(([pool, parts], index) => {
    const memory = pool.gpu_memory_bytes ? ` of ${gib(pool.gpu_memory_bytes)}` : "";
    const percent = (size) => `${Math.round(100 * size)}%`;
    return bar(`GPU ${index}`, parts, 1, percent, percent(sum(parts)) + memory);
  });
}

/** As `fleetserve plan` does: largest first, each on the fullest GPU of the first node with room. */
function arrange(pool, models) {
  const nodes = pool.gpus_per_node.map((gpus) => Array.from({ length: gpus }, () => []));
  for (const model of models.toSorted((a, b) => b.num_gpus - a.num_gpus)) {
    const [size, needed] = [Math.min(model.num_gpus, 1), Math.max(1, Math.floor(model.num_gpus))];
    for (let replica = 0; replica < model.replicas; replica++) {
      const roomy = nodes
        .map((node) => node.filter((gpu) => sum(gpu) + size <= 1 + 1e-9))
        .find((gpus) => gpus.length >= needed);
      for (const gpu of roomy?.sort((a, b) => sum(b) - sum(a)).slice(0, needed) ?? []) {
        gpu.push({ model, size });
      }
    }
  }
  return nodes.flat();
}

function hostBars(plan, models) {
  const partsOf = (key) =>
    models
      .filter((model) => model[key] > 0)
      .flatMap((model) => Array(model.replicas).fill({ model, size: model[key] }));
  const [cpus, ram] = [partsOf("num_cpus"), partsOf("ram_bytes")];
  return [
    bar("CPU", cpus, plan.cpus, short, `${short(sum(cpus))} of ${count(plan.cpus, "core")}`),
    bar("RAM", ram, plan.ram_bytes, gib, `${gib(sum(ram))} of ${gib(plan.ram_bytes)}`),
  ];
}

function bar(label, parts, capacity, format, usage) {
  const segments = parts.map(({ model, size }) => {
    const segment = element("span", `segment ${model.colour}`, element("span", "", model.name));
    segment.title = `${model.name}: ${format(size)}`;
    segment.style.width = `${(100 * size) / Math.max(capacity, sum(parts))}%`;
    return segment;
  });
  const head = [element("b", "", label), element("div", "bar", ...segments)];
  return element("div", "device", ...head, element("span", "muted", usage));
}

/** A client that is no admin is told its own counts, and no rates. */
function loadFigures({ kind, load }) {
  if (load && !("running" in load)) {
    return { "Your requests": load.requests, "In flight": load.in_flight, Errors: load.errors };
  }
  return {
    Queue: load ? Math.max(0, load.in_flight - load.running) : "–",
    "Tokens/s": load && GENERATING.includes(kind) ? Math.round(load.tokens_per_s) : "–",
    "Requests/s": load ? load.requests_per_s.toFixed(1) : "–",
    "Latency p50": duration(load?.latency_p50_ms),
    "Latency p90": duration(load?.latency_p90_ms),
  };
}

function modelCard(model, failure, rivals) {
  const load = model.load;
  const traits = [model.kind, model.vision && "sees", model.backend, model.share.device];
  const bounds = element("small", "muted", ` of ${model.min_replicas}–${model.max_replicas}`);
  const values = {
    Replicas: element("span", "", model.replicas, bounds),
    ...loadFigures(model),
    ...(model.adapters && { Adapters: model.adapters.served }),
    ...(model.sleep_after_s != null && {
      Awake: load ? Math.max(0, model.replicas - load.asleep) : "–",
      "Wakes in": duration(model.wake_s == null ? null : 1000 * model.wake_s),
    }),
  };
  return element(
    "article",
    `card ${model.colour}`,
    heading(model.name, statusOf(model)),
    element("p", "muted", traits.filter(Boolean).join(" · ")),
    load && !("requests_per_s" in load) ? "" : trendLine(model.trend),
    element("dl", "figures", ...figures(values)),
    element("p", "muted", rivals.length ? `Takes turns with ${rivals.join(", ")}` : ""),
    element("p", "muted", model.vision_reason ? `Reads no images: ${model.vision_reason}` : ""),
    element("p", "error", failure ?? ""),
    element("p", "error text", adapterFaults(model.adapters?.errors ?? {})),
  );
}

function adapterFaults(errors) {
  const lines = Object.entries(errors).map(([name, cause]) => `Adapter “${name}”: ${cause}`);
  const more = lines.length > FAULTS_SHOWN ? [`/health has all ${lines.length}.`] : [];
  return [...lines.slice(0, FAULTS_SHOWN), ...more].join("\n");
}

function failedCard(name, failure) {
  return element("article", "card pink", heading(name, "failed"), element("p", "error", failure));
}

function heading(name, status) {
  const pill = element("span", `status ${status}`, status);
  return element("div", "heading", element("h3", "dot", name), pill);
}

function trendLine(values) {
  const create = (tag) => document.createElementNS(SVG, tag);
  const [svg, area, line] = ["svg", "polygon", "polyline"].map(create);
  const [top, last] = [Math.max(...values) || 1, values.length - 1];
  const points = values.map((value, index) => `${index},${9.5 - (9 * value) / top}`);
  line.setAttribute("points", points.join(" "));
  area.setAttribute("points", `${points.join(" ")} ${last},10 0,10`);
  svg.setAttribute("viewBox", `0 0 ${last || 1} 10`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("role", "img");
  svg.ariaLabel = "Requests per second, lately";
  svg.append(area, line);
  return svg;
}

function scalingRow({ deployment, replicas, reason, at }) {
  const time = element("time", "muted", new Date(1000 * at).toLocaleTimeString());
  const change = element("b", "", `${deployment} → ${count(replicas, "replica")}`);
  return element("li", "", time, change, element("span", "", reason));
}
