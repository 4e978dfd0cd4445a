// The rules of a sumo bout: those of examples/sumobot/arena.py, which explains them.

export const ARENA_RADIUS = 4.73;
export const BOT_RADIUS = 0.5;
export const STEP_S = 0.02;
const TURN_DEG_PER_S = 200;
const ACCELERATION = 9.0;
const DRAG_PER_S = 3.0;
const BOUNCE = 0.6;
const DASH_SPEED = 3.5;
const DASH_COOLDOWN_S = 1.5;
const SKILL_MASS = 8.0;
const SKILL_S = 2.5;
const SKILL_COOLDOWN_S = 6.0;
export const BOUT_S = 30;

const RADIAN_DEG = 180 / Math.PI;

export class Bot {
  vx = 0;
  vy = 0;
  driveS = 0;
  turnS = 0;
  dashWaitS = 0;

  constructor(x, y, heading, skillWaitS) {
    Object.assign(this, { x, y, heading, skillWaitS });
  }

  get mass() {
    return this.skillWaitS > SKILL_COOLDOWN_S - SKILL_S ? SKILL_MASS : 1;
  }

  get out() {
    return Math.hypot(this.x, this.y) > ARENA_RADIUS;
  }

  /** The `state` of a query. */
  observe(enemy) {
    const [dx, dy, heading] = [enemy.x - this.x, enemy.y - this.y, this.heading / RADIAN_DEG];
    const off = Math.atan2(dy, dx) - heading;
    const angle = Number((RADIAN_DEG * Math.atan2(Math.sin(off), Math.cos(off))).toFixed(2));
    const fields = Object.entries({
      AngleToEnemy: angle,
      AngleToEnemyScore: Math.cos(angle / RADIAN_DEG),
      DistanceToEnemyScore: 1 - Math.hypot(dx, dy) / (2 * ARENA_RADIUS),
      NearBorderArenaScore: Math.hypot(this.x, this.y) / ARENA_RADIUS,
      FacingToArena: Math.cos(Math.atan2(this.y, this.x) - heading),
    });
    const text = fields.map(([name, value]) => `${name}=${value.toFixed(2)}`).join(", ");
    return `${text.replaceAll("-0.00", "0.00")}.`;
  }

  obey(actions) {
    this.driveS = actions.Accelerate ?? 0;
    this.turnS = (actions.TurnLeft ?? 0) - (actions.TurnRight ?? 0);
    if ("Dash" in actions && this.dashWaitS <= 0) {
      this.#speedUp(DASH_SPEED);
      this.dashWaitS = DASH_COOLDOWN_S;
    }
    if ("Skill" in actions && this.skillWaitS <= 0) this.skillWaitS = SKILL_COOLDOWN_S;
  }

  step() {
    const turnedS = Math.max(-STEP_S, Math.min(STEP_S, this.turnS));
    const drivenS = Math.min(STEP_S, this.driveS);
    this.heading += TURN_DEG_PER_S * turnedS;
    this.#speedUp(ACCELERATION * drivenS);
    this.vx *= 1 - DRAG_PER_S * STEP_S;
    this.vy *= 1 - DRAG_PER_S * STEP_S;
    this.x += this.vx * STEP_S;
    this.y += this.vy * STEP_S;
    this.turnS -= turnedS;
    this.driveS -= drivenS;
    this.dashWaitS -= STEP_S;
    this.skillWaitS -= STEP_S;
  }

  #speedUp(speed) {
    this.vx += speed * Math.cos(this.heading / RADIAN_DEG);
    this.vy += speed * Math.sin(this.heading / RADIAN_DEG);
  }
}

export class Bout {
  steps = 0;

  constructor(bots = randomBots()) {
    this.bots = bots;
  }

  get over() {
    return this.bots.some((bot) => bot.out) || this.steps * STEP_S >= BOUT_S;
  }

  /** The index of the only bot in the arena, or null. */
  get winner() {
    const [first, second] = this.bots;
    return first.out === second.out ? null : Number(first.out);
  }

  state(index) {
    return this.bots[index].observe(this.bots[1 - index]);
  }

  step() {
    if (this.over) return;
    for (const bot of this.bots) bot.step();
    collide(...this.bots);
    this.steps += 1;
  }
}

function randomBots() {
  const [reach, angle] = [1.5 + 1.5 * Math.random(), 2 * Math.PI * Math.random()];
  return [reach, -reach].map((r) => {
    const skillWaitS = (SKILL_COOLDOWN_S - SKILL_S) * Math.random();
    return new Bot(r * Math.cos(angle), r * Math.sin(angle), 360 * Math.random(), skillWaitS);
  });
}

function collide(first, second) {
  const [dx, dy] = [second.x - first.x, second.y - first.y];
  const overlap = 2 * BOT_RADIUS - Math.hypot(dx, dy);
  if (overlap <= 0) return;
  const [nx, ny] = [Math.cos(Math.atan2(dy, dx)), Math.sin(Math.atan2(dy, dx))];
  const closing = Math.max(0, (first.vx - second.vx) * nx + (first.vy - second.vy) * ny);
  for (const [bot, other, away] of [[first, second, -1], [second, first, 1]]) {
    const massRatio = (away * other.mass) / (first.mass + second.mass);
    bot.x += massRatio * overlap * nx;
    bot.y += massRatio * overlap * ny;
    bot.vx += massRatio * (1 + BOUNCE) * closing * nx;
    bot.vy += massRatio * (1 + BOUNCE) * closing * ny;
  }
}
