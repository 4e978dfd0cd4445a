// Builds elements and reads forms. Strings only ever become text nodes, never HTML.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** As replaceChildren, but a node that has not changed stays, and so does a selection in it. */
export function update(parent, ...children) {
  const fresh = [...element("div", "", ...children).childNodes];
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
  for (const [index, node] of fresh.entries()) {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) continue;
    else if (node instanceof Text && old instanceof Text && node.data.startsWith(old.data)) {
      old.appendData(node.data.slice(old.length));
    } else if (old.cloneNode().isEqualNode(node.cloneNode())) update(old, ...node.childNodes);
    else old.replaceWith(node);
  }
}

export const linesOf = (field) => field.value.split("\n").filter((line) => line.trim());

/** Throws if a field is blank, or has more lines of text than its `data-max-lines`. */
export function checkText(field, label) {
  const [count, { maxLines }] = [linesOf(field).length, field.dataset];
  if (count === 0) throw new Error(`“${label}” is blank. Type some text into it.`);
  if (count > maxLines) throw new Error(`“${label}” has ${count} lines. Keep at most ${maxLines}.`);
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

/** Takes files that are dropped anywhere on the page while `panel` shows. */
export function onDropFiles(panel, handle) {
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (panel.hidden || !event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would leave the console to show the file
      panel.classList.toggle("dropping", type === "dragover");
      if (type === "drop" && event.dataTransfer.files.length) handle([...event.dataTransfer.files]);
    });
  }
}

export function download(name, blob) {
  Object.assign(element("a"), { href: URL.createObjectURL(blob), download: name }).click();
}

export function onEscape(panel, handle) {
  panel.addEventListener(
    "keydown",
    ({ key, isComposing }) => key === "Escape" && !isComposing && handle(),
  );
}

/** An error that is about the API key is marked, and goes when the key changes. */
export function showError(line, error) {
  update(line, ...(error ? [error.message] : []));
  line.classList.toggle("about-key", error?.cause === "key");
}

export function showRunning(form, isBusy, canStop = isBusy) {
  const { run, stop } = form.elements;
  run.ariaDisabled = String(isBusy); // `disabled` would drop the keyboard's focus
  if (!stop) return;
  if (!canStop && document.activeElement === stop) run.focus();
  stop.hidden = !canStop;
}

/** Runs a panel's requests one at a time, and owns its Stop button and its error line. */
export class Activity {
  #controller = null;

  constructor(panel, form) {
    this.error = panel.querySelector(".error");
    this.form = form;
    form.elements.stop?.addEventListener("click", () => this.stop());
    onEscape(panel, () => this.stop());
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
      if (!this.#controller.signal.aborted) showError(this.error, error);
    } finally {
      this.#show(null);
    }
  }

  #show(controller) {
    this.#controller = controller;
    showRunning(this.form, this.busy);
  }
}
