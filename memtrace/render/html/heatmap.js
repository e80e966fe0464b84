// Draws each figure's data-map: cells are (row, slice, samples) triples, and bands name the rows.

const LEFT = innerWidth < 600 ? 96 : 150, BOTTOM = 22, LINE = 14, CELL = 3;  // pixels
const COLOURS = [[32, 36, 104], [122, 36, 124], [212, 72, 66], [250, 164, 30], [252, 252, 170]];

function colour(fraction) {
  const at = fraction * (COLOURS.length - 1), low = Math.min(Math.floor(at), COLOURS.length - 2);
  return `rgb(${COLOURS[low].map((part, i) => part + (COLOURS[low + 1][i] - part) * (at - low))})`;
}

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

// Rounds `least` up to the next of 1, 2, 5, 10, 20 and so on.
function roundStep(least) {
  const power = 10 ** Math.max(Math.floor(Math.log10(least)), 0);
  return power * [1, 2, 5, 10].find(digit => digit * power >= least);
}

// Adds a line of text at `y` to those `taken`, unless it would overlap one of them.
function claim(taken, y) {
  const isFree = taken.every(other => Math.abs(other - y) >= LINE);
  if (isFree) taken.push(y);
  return isFree;
}

class HeatMap {
  constructor(figure) {
    Object.assign(this, JSON.parse(figure.dataset.map));
    this.rows = 0;
    for (const band of this.bands) {
      band.first = this.rows;
      this.rows += band.rows;
    }
    [this.canvas, this.tip, this.caption] = ["canvas", "output", "figcaption"].map(
      name => figure.appendChild(document.createElement(name)));
    this.canvas.onpointerdown = event => { this.anchor = this.pointOf(event); };
    this.canvas.onpointermove = event => this.anchor ? this.outline(event) : this.hover(event);
    this.canvas.onpointerup = event => this.release(event);
    this.canvas.onpointerleave = event => this.release(event);
    this.canvas.onpointercancel = () => { this.anchor = null; };  // A finger scrolls the page.
    this.canvas.ondblclick = () => this.zoom(0, this.rows, 0, this.slices);
    addEventListener("resize", () => this.draw());
    this.zoom(0, this.rows, 0, this.slices);
  }

  zoom(top, bottom, left, right) {
    this.view = {top, bottom, left, right};
    this.draw();
  }

  // Cells are summed into bins that are large enough to see. A bin never spans two bands.
  bin() {
    const {top, bottom, left, right} = this.view;
    const together = this.together = 2 ** Math.max(Math.round(Math.log2((bottom - top) * CELL / this.height)), 0);
    const binOfRow = [];
    this.across = Math.ceil((right - left) * CELL / this.width);
    this.columns = Math.ceil((right - left) / this.across);
    this.lines = [];
    for (const band of this.bands) {
      const end = Math.min(band.first + band.rows, bottom);
      for (let row = Math.max(band.first, top); row < end; row += together) {
        const line = {band, row, end: Math.min(row + together, end), sums: new Float64Array(this.columns)};
        for (let each = row; each < line.end; each++) binOfRow[each] = line;
        this.lines.push(line);
      }
    }
    this.most = this.total = 0;
    for (let at = 0; at < this.cells.length; at += 3) {
      const line = binOfRow[this.cells[at]], slice = this.cells[at + 1];
      if (!line || slice < left || slice >= right) continue;
      const sum = line.sums[Math.floor((slice - left) / this.across)] += this.cells[at + 2];
      this.most = Math.max(this.most, sum);
      this.total += this.cells[at + 2];
    }
  }

  address({band}, row) {
    if (band.start === null) return "";
    return "0x" + (BigInt(band.start) + BigInt(row - band.first) * BigInt(band.size)).toString(16);
  }

  time(column) {
    return duration(Math.min(this.view.left + column * this.across, this.view.right) * this.step);
  }

  draw() {
    const {canvas} = this, pen = canvas.getContext("2d"), scale = devicePixelRatio;
    [canvas.width, canvas.height] = [canvas.clientWidth * scale, canvas.clientHeight * scale];
    [this.width, this.height] = [Math.max(canvas.clientWidth - LEFT, CELL), canvas.clientHeight - BOTTOM];
    this.bin();
    pen.scale(scale, scale);
    pen.fillStyle = "#0c0d1c";
    pen.fillRect(LEFT, 0, this.width, this.height);
    const wide = this.width / this.columns, high = this.height / this.lines.length;
    this.lines.forEach(({sums}, y) => sums.forEach((sum, x) => {
      if (!sum) return;
      pen.fillStyle = colour(Math.log1p(sum) / Math.log1p(this.most));
      pen.fillRect(Math.floor(LEFT + x * wide), Math.floor(y * high), Math.ceil(wide), Math.ceil(high));
    }));
    this.label(pen, wide, high);
    this.caption.textContent = `${this.total.toLocaleString("en")} samples in view; the brightest cell has ` +
      `${this.most.toLocaleString("en")} (log scale). Drag to zoom, double-click to reset.`;
  }

  // The bands in view, each with its rows and the pixels that they take.
  stretches(high) {
    const stretches = [];
    this.lines.forEach(({band, row, end}, at) => {
      if (stretches.at(-1)?.band !== band) stretches.push({band, row, top: at * high});
      Object.assign(stretches.at(-1), {end, bottom: (at + 1) * high});
    });
    return stretches;
  }

  // Where labels would overlap, the taller band's is kept. Hovering shows the others.
  label(pen, wide, high) {
    pen.font = "12px monospace";
    pen.textBaseline = "top";
    const stretches = this.stretches(high), names = [], addresses = [];
    pen.fillStyle = "#ffffffc0";
    for (const {top} of stretches.slice(1)) pen.fillRect(LEFT, top, this.width, 1);
    stretches.sort((a, b) => (b.bottom - b.top) - (a.bottom - a.top));
    for (const stretch of stretches) {
      this.labelBand(pen, stretch, names);
      if (stretch.band.start !== null) this.labelAddresses(pen, stretch, high, addresses);
    }
    this.labelTimes(pen, wide);
  }

  labelBand(pen, {band, top}, taken) {
    const y = Math.min(top + 2, this.height - LINE);
    if (!claim(taken, y)) return;
    const letters = Math.floor(this.width / 2 / pen.measureText("0").width);
    const text = band.label.length > letters ? band.label.slice(0, Math.max(letters - 1, 0)) + "…" : band.label;
    const length = pen.measureText(text).width + 8;
    [pen.textAlign, pen.fillStyle] = ["right", "#0c0d1cb0"];
    pen.fillRect(LEFT + this.width - length, y - 1, length, LINE);
    pen.fillStyle = "#fff";
    pen.fillText(text, LEFT + this.width - 4, y);
  }

  // Ticks are at multiples of the smallest power of two that keeps their labels apart.
  labelAddresses(pen, stretch, high, taken) {
    const {band, top} = stretch, rowHeight = high / this.together;
    const number = BigInt(band.start) / BigInt(band.size) + BigInt(stretch.row - band.first);
    const firstAt = rows => stretch.row + Number((BigInt(rows) - number % BigInt(rows)) % BigInt(rows));
    const apart = 2 ** Math.max(Math.ceil(Math.log2(2.5 * LINE / rowHeight)), 0);
    let rounded = apart;
    while (firstAt(rounded) >= stretch.end) rounded /= 2;
    [pen.textAlign, pen.fillStyle] = ["right", getComputedStyle(this.caption).color];
    for (let row = firstAt(rounded); row < stretch.end; row += apart) {
      const y = top + (row - stretch.row) * rowHeight, textY = clamp(y - 5, 0, this.height - LINE / 2);
      if (!claim(taken, textY)) continue;
      pen.fillRect(LEFT - 5, y, 5, 1);
      pen.fillText(this.address(stretch, row), LEFT - 8, textY, LEFT - 8);
    }
  }

  labelTimes(pen, wide) {
    const first = this.view.left * this.step, last = this.view.right * this.step;
    const pixels = wide / (this.across * this.step), step = roundStep(90 / pixels);
    [pen.textAlign, pen.fillStyle] = ["left", getComputedStyle(this.caption).color];
    for (let time = Math.ceil(first / step) * step; time < last; time += step) {
      const x = LEFT + (time - first) * pixels, text = duration(time);
      pen.fillRect(x, this.height, 1, 5);
      if (x + pen.measureText(text).width <= LEFT + this.width) pen.fillText(text, x, this.height + 7);
    }
  }

  pointOf(event) {
    const box = this.canvas.getBoundingClientRect(), x = event.clientX - box.left, y = event.clientY - box.top;
    const column = clamp(Math.floor((x - LEFT) / this.width * this.columns), 0, this.columns - 1);
    const at = clamp(Math.floor(y / this.height * this.lines.length), 0, this.lines.length - 1);
    return {x, y, column, line: this.lines[at]};
  }

  hover(event) {
    const {x, y, column, line} = this.pointOf(event);
    const range = line.band.start === null ? "" : `${this.address(line, line.row)}-${this.address(line, line.end)}\n`;
    this.tip.textContent = x < LEFT || y > this.height ? "" :
      `${line.band.label}\n${range}${this.time(column)} to ${this.time(column + 1)}\n${line.sums[column]} samples`;
    this.tip.style.left = `${x > this.width / 2 ? x - this.tip.offsetWidth - 12 : x + 12}px`;
    this.tip.style.top = `${y + 12}px`;
  }

  outline(event) {
    const {x, y} = this.pointOf(event), pen = this.canvas.getContext("2d");
    this.draw();
    pen.strokeStyle = "#4fd1ff";
    pen.strokeRect(x, y, this.anchor.x - x, this.anchor.y - y);
  }

  release(event) {
    const from = this.anchor, to = this.pointOf(event), {left, right} = this.view;
    this.anchor = null;
    this.tip.textContent = "";
    if (!from || Math.hypot(from.x - to.x, from.y - to.y) < 5) return;
    const columns = [from.column, to.column];
    this.zoom(Math.min(from.line.row, to.line.row), Math.max(from.line.end, to.line.end),
              left + Math.min(...columns) * this.across,
              Math.min(left + (Math.max(...columns) + 1) * this.across, right));
  }
}

document.querySelectorAll("[data-map]").forEach(figure => new HeatMap(figure));
