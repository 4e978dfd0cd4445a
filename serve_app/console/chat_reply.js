// Streams a reply into its chat in storage, from which every browser tab draws it.
//
// Each stream writes a turn of its own, even when it continues another, so no two write the same.
// The lease only keeps other tabs from starting a second reply: if it lapses, both are kept.

import { stream } from "./api.js";
import * as store from "./chat_store.js";
import { duration } from "./dom.js";
import { newId } from "./storage.js";

const STORE_EVERY_MS = 50;
const RENEW_EVERY_MS = 1000;
const LEASE_MS = 5000;

export class Reply {
  #field = `turn ${newId()}`;
  #controller = new AbortController();
  #isChanged = false;
  #storedMs = 0;

  /** It answers the message at `at`, and goes on from `earlier` if there is one. */
  constructor(chatId, at, earlier, onStore) {
    // Half a thought cannot be continued. It stays above, and the reply starts again.
    const { content = "", reasoning = "" } = earlier?.content ? earlier : {};
    this.turn = { at, role: "assistant", content, reasoning, finished: false };
    Object.assign(this, { chatId, onStore });
    const isSaved = this.#store(LEASE_MS);
    if (isSaved && earlier && (content || !earlier.reasoning))
      store.remove(chatId, `turn ${earlier.id}`);
  }

  get isStopped() {
    return this.#controller.signal.aborted;
  }

  stop() {
    this.#controller.abort();
  }

  /** `calling` is a promise, since pictures take a moment to read. */
  async receive(calling) {
    const release = () => this.#store(0);
    const timer = setInterval(() => this.#tick(), STORE_EVERY_MS);
    addEventListener("pagehide", release);
    try {
      const call = await calling;
      await this.#read(stream(call, this.#controller.signal), call.body.max_tokens);
    } finally {
      clearInterval(timer);
      removeEventListener("pagehide", release);
      release();
    }
  }

  #tick() {
    if (!this.#isChanged && performance.now() - this.#storedMs < RENEW_EVERY_MS) return;
    this.#store(LEASE_MS);
    this.onStore();
  }

  #store(leaseMs) {
    [this.#isChanged, this.#storedMs] = [false, performance.now()];
    const lease = leaseMs && { leaseUntil: Date.now() + leaseMs };
    return store.put(this.chatId, this.#field, { ...this.turn, ...lease });
  }

  async #read(frames, maxTokens) {
    const [reply, startedMs] = [this.turn, performance.now()];
    let firstMs = null;
    for await (const { choices, usage } of frames) {
      const { delta = {}, finish_reason: finishReason } = choices[0] ?? {};
      reply.content += delta.content ?? "";
      reply.reasoning += delta.reasoning_content ?? "";
      reply.finished ||= finishReason === "stop";
      if (firstMs === null && (delta.content || delta.reasoning_content)) {
        firstMs = performance.now();
        reply.timing = `First token in ${duration(firstMs - startedMs)}`;
      }
      if (usage && firstMs !== null) {
        const rate = (1000 * usage.completion_tokens) / (performance.now() - startedMs);
        reply.timing += ` · ${usage.completion_tokens} tokens · ${rate.toFixed(1)} tokens/s`;
        if (!reply.finished) {
          const isAsked = usage.completion_tokens === maxTokens;
          const limit = isAsked ? "“Max tokens”" : "the model's limit of context or output";
          reply.timing += ` · Stopped at ${limit}`;
        }
      }
      this.#isChanged = true;
    }
  }
}
