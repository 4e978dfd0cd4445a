// Draws a chat's turns. Elements are kept, so reasoning that was unfolded stays so.

import { element, update } from "./dom.js";
import { markdown } from "./markdown.js";
import { drawPictures } from "./pictures.js";

export function drawTurns(log, turns) {
  while (log.children.length > turns.length) log.lastChild.remove();
  turns.forEach((turn, at) => fillTurn(log.children[at] ?? log.appendChild(turnNode()), turn));
}

function turnNode() {
  const summary = element("summary", "", "Reasoning");
  const reasoning = element("details", "muted", summary, element("p", "reasoning text"));
  const parts = [element("div", "pictures"), element("div", "content")];
  return element("div", "", reasoning, ...parts, element("p", "timing muted"));
}

const drawnTurns = new WeakMap(); // by element

function fillTurn(node, turn) {
  drawPictures(node.querySelector(".pictures"), turn.pictures);
  const drawn = drawnTurns.get(node);
  if (["role", "content", "reasoning", "timing"].every((key) => drawn?.[key] === turn[key])) return;
  drawnTurns.set(node, turn);
  const part = (name) => node.querySelector(`.${name}`);
  node.className = `turn ${turn.role}`;
  node.querySelector("details").hidden = !turn.reasoning;
  update(part("reasoning"), turn.reasoning);
  update(part("content"), ...(turn.role === "user" ? [turn.content] : markdown(turn.content)));
  update(part("timing"), turn.timing);
}
