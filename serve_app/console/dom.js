// Builds elements and reads forms. Strings only ever become text nodes, never HTML.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** The children of a <dl>, from an object of labels and values. */
export function figures(values) {
  return Object.entries(values).map(([label, value]) =>
    element("div", "", element("dt", "", label), element("dd", "", value)),
  );
}

export function duration(ms) {
  if (ms == null) return "–";
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

/** A form's number fields by name. Empty ones are left to the model's defaults. */
export function numbersOf(form) {
  const filled = [...form.querySelectorAll("input[type=number]")].filter((input) => input.value);
  return Object.fromEntries(filled.map((input) => [input.name, input.valueAsNumber]));
}

export function onSubmit(form, handle) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}

/** Runs a panel's requests one at a time, and owns its Stop button and its error line. */
export class Activity {
  #controller = null;

  constructor(panel, form) {
    this.error = panel.querySelector(".error");
    this.buttons = form.elements;
    this.buttons.stop?.addEventListener("click", () => this.stop());
    panel.addEventListener("keydown", (event) => event.key === "Escape" && this.stop());
  }

  get busy() {
    return this.#controller !== null;
  }

  stop() {
    this.#controller?.abort();
  }

  /** Calls `work(signal)`. A failure is shown, and never thrown. */
  async run(work) {
    this.error.textContent = "";
    this.#show(new AbortController());
    try {
      await work(this.#controller.signal);
    } catch (error) {
      if (!this.#controller.signal.aborted) this.error.textContent = error.message;
    } finally {
      this.#show(null);
    }
  }

  #show(controller) {
    this.#controller = controller;
    const { run, stop } = this.buttons;
    run.ariaDisabled = String(this.busy); // `disabled` would drop the keyboard's focus
    if (!stop) return;
    if (document.activeElement === stop) run.focus();
    stop.hidden = !this.busy;
  }
}
