// Draws the figure that has data-flame. Names reach the document only as text, never as markup.

const ROW_HEIGHT = 22, MIN_LABEL_WIDTH = 24;  // pixels

class FlameGraph {
  constructor(figure) {
    const {names, boxes, isWaiting} = JSON.parse(figure.dataset.flame);
    this.isWaiting = isWaiting;
    this.boxes = boxes.map(([depth, start, amount, name, isApp, line]) => (
      {depth, start, amount, end: start + amount, name: names[name][0], label: names[name][1], isApp, line}));
    this.root = this.boxes[0];
    const add = (parent, name, properties) => Object.assign(parent.appendChild(document.createElement(name)), properties);
    const tools = add(figure, "div", {className: "tools"});
    this.search = add(tools, "input", {type: "search", placeholder: "Find a function", ariaLabel: "Find a function"});
    this.reset = add(tools, "button", {className: "reset", textContent: "Reset zoom"});
    this.caption = add(figure, "figcaption", {});
    this.graph = add(figure, "div", {className: "boxes"});
    this.search.oninput = () => this.draw();
    this.reset.onclick = () => this.zoom(this.root);
    this.graph.onpointerleave = () => this.summarize();
    addEventListener("resize", () => this.draw());
    this.zoom(this.root);
  }

  zoom(box) {
    this.focus = box;
    this.reset.disabled = box === this.root;
    this.draw();
  }

  matches(box) {
    return this.search.value !== "" && box.name.toLowerCase().includes(this.search.value.toLowerCase());
  }

  amountText(amount) {
    const share = `${(100 * amount / this.root.amount).toFixed(1)}%`;
    return this.isWaiting ? `${share} of the waiting (${duration(amount, 3)})` : `${share} of the overhead`;
  }

  describe(box) {
    this.caption.textContent = `${box.label}: ${this.amountText(box.amount)}${box.line && `, most at ${box.line}`}`;
  }

  // A match inside another match, as in a recursion, is counted once.
  summarize() {
    if (!this.search.value) return this.describe(this.focus);
    let amount = 0, covered = 0;
    for (const box of this.boxes.filter(box => this.matches(box)).sort((a, b) => a.start - b.start)) {
      amount += Math.max(box.end - Math.max(box.start, covered), 0);
      covered = Math.max(covered, box.end);
    }
    this.caption.textContent = `Matches: ${this.amountText(amount)}`;
  }

  // The focus and its callers take the whole width, and its callees share it.
  draw() {
    const {focus} = this, pixels = this.graph.clientWidth, buttons = document.createDocumentFragment();
    const hadKeyboard = this.graph.contains(document.activeElement);
    let deepest = 0, focused;
    for (const box of this.boxes) {
      const start = Math.max(box.start, focus.start), width = (Math.min(box.end, focus.end) - start) / focus.amount;
      if (width * pixels < 1) continue;
      const button = buttons.appendChild(document.createElement("button"));
      button.classList.toggle("app", box.isApp === 1);
      button.classList.toggle("caller", box.depth < focus.depth);
      button.classList.toggle("match", this.matches(box));
      button.textContent = width * pixels >= MIN_LABEL_WIDTH ? box.label : "";
      button.title = box.name;
      button.style.left = `${100 * (start - focus.start) / focus.amount}%`;
      button.style.width = `${100 * width}%`;
      button.style.top = `${box.depth * ROW_HEIGHT}px`;
      button.onclick = () => this.zoom(box);
      button.onpointerenter = button.onfocus = () => this.describe(box);
      deepest = Math.max(deepest, box.depth);
      if (box === focus) focused = button;
    }
    this.graph.replaceChildren(buttons);
    this.graph.style.height = `${(deepest + 1) * ROW_HEIGHT}px`;
    if (hadKeyboard) focused?.focus({preventScroll: true});
    this.summarize();
  }
}

document.querySelectorAll("[data-flame]").forEach(figure => new FlameGraph(figure));
