// The Arena tab: two bots on /query. As in the game, time never waits for a model: each bot asks
// every 100 ms with one request in flight, and a late answer is a late move.

import { modelPath, send } from "./api.js";
import { duration, figures, showError } from "./dom.js";
import { keepFields } from "./kept_fields.js";
import { ARENA_RADIUS, BOT_RADIUS, BOUT_S, Bout, STEP_S } from "./ring.js";

const QUERY_MS = 100;
const BETWEEN_BOUTS_MS = 1500;
const LONGEST_FRAME_MS = 250;
const TRAIL_POINTS = 90;

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function mount(panel) {
  const [button, verdict] = [panel.querySelector(".play"), panel.querySelector(".verdict")];
  const corners = ["blue", "orange"].map((colour) => new Corner(panel, colour));
  let bout = new Bout();
  let match = null; // an AbortController, while they play

  function draw() {
    corners.forEach((corner, index) => corner.draw(bout.bots[index]));
    const leftS = Math.max(0, Math.ceil(BOUT_S - bout.steps * STEP_S));
    panel.querySelector(".clock").textContent = `${leftS} s left`;
  }

  function pause() {
    match?.abort();
    match = null;
    button.textContent = "Start";
  }

  async function drive(corner, index, signal) {
    while (!signal.aborted) {
      const [due, asked] = [sleep(QUERY_MS), bout];
      try {
        if (!asked.over) asked.bots[index].obey(await corner.ask(asked.state(index), signal));
      } catch (error) {
        if (signal.aborted) return;
        showError(corner.part("error"), error);
        pause();
      }
      await due;
    }
  }

  async function playBout(signal) {
    if (bout.over) {
      bout = new Bout();
      for (const corner of corners) corner.trail = [];
    }
    verdict.textContent = "The first bot to leave the arena loses.";
    let playedMs = performance.now();
    while (!bout.over) {
      await new Promise(requestAnimationFrame);
      if (signal.aborted) return;
      const nowMs = performance.now();
      playedMs = Math.max(playedMs, nowMs - LONGEST_FRAME_MS);
      for (; playedMs < nowMs; playedMs += 1000 * STEP_S) bout.step();
      draw();
    }
    const winner = corners[bout.winner];
    winner?.win();
    const why = bout.bots[0].out ? "Both left the arena" : "Time ran out";
    verdict.textContent = winner ? `${winner.name} wins.` : `${why}: a draw.`;
    await sleep(BETWEEN_BOUTS_MS);
  }

  async function play() {
    match = new AbortController();
    const { signal } = match;
    button.textContent = "Pause";
    corners.forEach((corner, index) => drive(corner, index, signal));
    while (!signal.aborted) await playBout(signal);
  }

  button.addEventListener("click", () => (match ? pause() : play()));
  document.addEventListener("visibilitychange", () => document.hidden && pause());
  panel.querySelector(".floor").setAttribute("r", ARENA_RADIUS);
  draw();
  const fillFields = keepFields(panel);
  function onClient() {
    pause();
    fillFields();
    for (const line of panel.querySelectorAll("code")) line.replaceChildren();
  }
  return { call: () => corners[0].call(bout.state(0)), onHide: pause, onClient };
}

/** One bot's picture, and the card with its model, figures and latest exchange. */
class Corner {
  trail = [];
  #wins = 0;
  #answers = 0;
  #latencyMs = null;

  constructor(panel, colour) {
    this.part = (name) => panel.querySelector(`.corner.${colour} .${name}`);
    this.name = this.part("dot").textContent;
    this.body = panel.querySelector(`.bot.${colour}`);
    this.line = panel.querySelector(`.trail.${colour}`);
    this.body.querySelector("circle:not(.halo)").setAttribute("r", BOT_RADIUS);
    this.#showFigures();
  }

  call(state) {
    return { path: modelPath(this.part("model").value, "query"), body: { state } };
  }

  async ask(state, signal) {
    const startedMs = performance.now();
    const answer = await send(this.call(state), signal);
    this.#latencyMs = performance.now() - startedMs;
    this.#answers += 1;
    this.#showFigures();
    this.part("state").textContent = state;
    this.part("answer").textContent = answer.raw_output ?? "";
    this.part("error").textContent = answer.error ?? "";
    return answer.action;
  }

  win() {
    this.#wins += 1;
    this.#showFigures();
  }

  draw({ x, y, heading, mass }) {
    this.trail = [...this.trail.slice(-TRAIL_POINTS), `${x},${y}`];
    this.line.setAttribute("points", this.trail.join(" "));
    this.body.setAttribute("transform", `translate(${x} ${y}) rotate(${heading})`);
    this.body.classList.toggle("heavy", mass > 1);
  }

  #showFigures() {
    const values = { Wins: this.#wins, Answers: this.#answers, Latency: duration(this.#latencyMs) };
    this.part("figures").replaceChildren(...figures(values));
  }
}
