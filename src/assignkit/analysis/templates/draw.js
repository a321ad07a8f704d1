// Drawing on canvases. Coordinates are the input's pixels, and a column named "=x" holds the value x.

function unpackColumn([low, step, text]) {
  const steps = new Uint16Array(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);
  return Array.from(steps, (count) => (count === 65535 ? NaN : low + step * count));
}

// The priors of one of a view's layers, as objects, unpacked on first use.
function getPriors(view, name) {
  const layer = view.layers[name];
  if (layer && !layer.priors) {
    const columns = Object.entries(layer.columns).map(([key, column]) => [key, unpackColumn(column)]);
    layer.priors = columns[0][1].map((_, row) => Object.fromEntries(columns.map(([key, column]) => [key, column[row]])));
  }
  return layer?.priors ?? [];
}

const getCounts = (view) => (view.unpacked ??= unpackColumn(view.counts));
const getValueKeys = (view) => Object.keys(view.layers.positives.columns).filter((key) => key[0] === "=");
const getBox = (prior, name) => (`${name}.0` in prior ? [0, 1, 2, 3, 4].map((side) => prior[`${name}.${side}`]).filter((value) => value !== undefined) : null);
// An upright box is [x1, y1, x2, y2], and an oriented box is [x, y, width, height, angle].
const toOriented = (box) => (box.length === 5 ? box : [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1], 0]);

function containsPoint(box, [pointX, pointY], tolerance) {
  const [x, y, width, height, angle] = toOriented(box), [dx, dy, cos, sin] = [pointX - x, pointY - y, Math.cos(angle), Math.sin(angle)];
  return Math.abs(dx * cos + dy * sin) < width / 2 + tolerance && Math.abs(dy * cos - dx * sin) < height / 2 + tolerance;
}

const getObjectColor = (row, alpha = 1) => `hsl(${36 + 270 * ((row * DATA.hueStep) % 1)} 100% 70% / ${alpha})`;
const getRampColor = (fraction, alpha = 1) => `rgb(${DATA.colors[Math.round(fraction * (DATA.colors.length - 1))].join(" ")} / ${alpha})`;
const formatNumber = (value) => String(Number(value.toPrecision(2)));

// The minimum and the maximum of a value, and of any `more` numbers.
function computeExtent(priors, key, ...more) {
  const finite = [...more, ...priors.map((prior) => prior[key]).filter(Number.isFinite)], first = finite[0] ?? 0;
  return [finite.reduce((a, b) => Math.min(a, b), first), finite.reduce((a, b) => Math.max(a, b), first)];
}
const computeRange = (priors, key) => computeExtent(priors, key, 0);

// Round numbers that enclose an extent.
function computeTicks([low, high]) {
  const approximateStep = (high - low || 1) / 5, unit = 10 ** Math.floor(Math.log10(approximateStep));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= approximateStep), first = Math.floor(low / step);
  return Array.from({ length: Math.max(1, Math.ceil(high / step) - first) + 1 }, (_, index) => (first + index) * step);
}
const normalize = (value, [low, high]) => (high > low ? (value - low) / (high - low) || 0 : 0);

// A canvas that shows `area` of an image.
class Viewport {
  constructor(image, area, longSide, filter) {
    const [width, height] = [area[2] - area[0], area[3] - area[1]];
    this.area = area;
    this.zoom = longSide / Math.max(width, height);
    this.unit = Math.max(longSide / 520, 2) / this.zoom; // a thin line's width
    this.canvas = Object.assign(document.createElement("canvas"), {
      width: Math.ceil(width * this.zoom),
      height: Math.ceil(height * this.zoom),
    });
    const context = (this.context = this.canvas.getContext("2d"));
    context.fillRect(0, 0, this.canvas.width, this.canvas.height);
    context.setTransform(this.zoom, 0, 0, this.zoom, -area[0] * this.zoom, -area[1] * this.zoom);
    context.imageSmoothingEnabled = this.zoom < 8;
    context.filter = filter;
    context.drawImage(image.element, 0, 0, ...image.size);
    context.filter = "none";
  }

  stroke(color, width, dash = 0) {
    Object.assign(this.context, { strokeStyle: color, lineWidth: width * this.unit });
    this.context.setLineDash(dash ? [dash * this.unit, 3 * this.unit] : []);
    this.context.stroke();
  }

  box(box, color, width, dash) {
    const [x, y, boxWidth, boxHeight, angle] = toOriented(box);
    this.context.beginPath();
    this.context.save();
    this.context.translate(x, y);
    this.context.rotate(angle);
    this.context.rect(-boxWidth / 2, -boxHeight / 2, boxWidth, boxHeight);
    this.context.restore();
    this.stroke(color, width, dash);
  }

  ellipse(x, y, rx, ry, color, width) {
    this.context.beginPath();
    this.context.ellipse(x, y, rx, ry, 0, 0, 2 * Math.PI);
    this.stroke(color, width);
  }

  dot({ x, y }, radius, color, outline) {
    this.context.beginPath();
    this.context.arc(x, y, radius, 0, 2 * Math.PI);
    this.context.fillStyle = color;
    this.context.fill();
    if (outline) this.stroke(outline, 0.8);
  }

  cell({ x, y }, side, color) {
    this.context.fillStyle = color;
    this.context.fillRect(x - side / 2, y - side / 2, side, side);
  }

  pointAt(event) {
    const frame = this.canvas.getBoundingClientRect();
    const scale = this.canvas.width / frame.width / this.zoom;
    return [this.area[0] + (event.clientX - frame.left) * scale, this.area[1] + (event.clientY - frame.top) * scale];
  }
}

// One method's panel: every object, or the surroundings of the selected one.
function drawPanel(image, view, state, longSide) {
  const selected = image.objects[state.object], zoomed = state.zoomed && selected;
  const viewport = new Viewport(image, zoomed ? selected.window : [0, 0, ...image.size], longSide, "saturate(.5) brightness(.7)");
  const radius = (prior) => Math.min((view.strides[prior.level] ?? 99) / 3, (zoomed ? 7 + 4 * prior.level : 4 + 1.5 * prior.level) * viewport.unit);
  const onLevel = (prior) => state.level < 0 || prior.level === state.level;
  const isSelected = (prior) => !zoomed || prior.gtIndex === state.object;
  const getVisiblePriors = (name) => (state.layers.has(name) ? getPriors(view, name).filter(onLevel) : []);

  for (const prior of getVisiblePriors("depressed")) {
    if (prior.level === Math.max(state.level, 0)) viewport.cell(prior, view.strides[prior.level], "rgb(40 110 255 / .4)");
  }
  for (const prior of getVisiblePriors("references")) viewport.box(getBox(prior, "prior"), "rgb(255 255 255 / .22)", 0.7);
  for (const prior of getVisiblePriors("ignored")) viewport.dot(prior, radius(prior) * 0.6, "rgb(170 170 170 / .6)");
  for (const prior of getVisiblePriors("candidates").filter(isSelected)) viewport.ellipse(prior.x, prior.y, radius(prior) * 1.25, radius(prior) * 1.25, "#fff", 0.7);

  image.objects.forEach(({ box, status: kind }, row) => {
    const [x, y, width, height] = toOriented(box);
    const isUnassigned = kind !== "ignored" && !getCounts(view)[row], ringRadius = Math.hypot(width, height) / 2 + 4 * viewport.unit;
    viewport.box(box, kind === "ignored" ? "#aaa" : isUnassigned ? "#ff4d4d" : getObjectColor(row, zoomed ? 0.6 : 0.9), 1.3, kind === "ignored" ? 3 : 0);
    if (isUnassigned) viewport.ellipse(x, y, ringRadius, ringRadius, "#ff4d4d", 2);
  });
  if (selected) viewport.box(selected.box, "#fff", 2);

  const key = getValueKeys(view).includes(state.value) ? state.value : "=weight", priorsByObject = new Map();
  for (const prior of getPriors(view, "positives")) (priorsByObject.get(prior.gtIndex) ?? priorsByObject.set(prior.gtIndex, []).get(prior.gtIndex)).push(prior);
  const ranges = new Map([...priorsByObject].map(([row, priors]) => [row, computeRange(priors, key)]));
  const getOpacity = (prior) => normalize(prior[key], ranges.get(prior.gtIndex));
  const priors = getPriors(view, "positives").filter(onLevel).sort((a, b) => isSelected(a) - isSelected(b) || getOpacity(a) - getOpacity(b) || b.level - a.level);
  for (const prior of priors) {
    const fraction = getOpacity(prior), alpha = Math.max(Math.sqrt(fraction), view.soft ? 0 : 0.45);
    if (alpha < 0.1) continue;
    for (const [name, dash] of [["prior", 7], ["predicted", 1.5]]) {
      const box = isSelected(prior) && state.layers.has(name) && getBox(prior, name);
      if (box) viewport.box(box, getObjectColor(prior.gtIndex, alpha * 0.8), 1, dash);
    }
    if (zoomed && isSelected(prior)) viewport.dot(prior, radius(prior), getRampColor(fraction, alpha), `rgb(255 255 255 / ${alpha})`);
    else viewport.dot(prior, radius(prior) * (zoomed ? 0.55 : 1), getObjectColor(prior.gtIndex, alpha), `rgb(0 0 0 / ${alpha})`);
  }
  return viewport;
}

// One value of one object's positives on one level, with its class's center prior if there is one.
function drawMap(image, object, priors, key, range, stride, centerPrior) {
  const viewport = new Viewport(image, object.window, 300, "grayscale(1) brightness(.6)"), [x, y] = toOriented(object.box);
  for (const prior of priors.toSorted((a, b) => a[key] - b[key])) {
    const fraction = normalize(prior[key], range);
    viewport.cell(prior, stride, getRampColor(fraction, 0.4 + 0.5 * fraction));
  }
  viewport.box(object.box, "#4ff", 1.2);
  if (centerPrior) viewport.ellipse(x + centerPrior[0] * stride, y + centerPrior[1] * stride, centerPrior[2] * stride, centerPrior[3] * stride, "#fff", 1.2);
  return viewport.canvas;
}

// One value of each positive against another. The selected object's stand out.
function drawChart(canvas, priors, xKey, yKey, object) {
  Object.assign(canvas, { width: 1080, height: 600 });
  const context = canvas.getContext("2d"), style = getComputedStyle(canvas), color = (name) => style.getPropertyValue(name);
  const [xs, ys] = [xKey, yKey].map((key) => computeTicks(computeExtent(priors, key))), label = (tick) => Number(tick.toPrecision(6));
  const toX = (value) => 90 + 950 * normalize(value, [xs[0], xs.at(-1)]), toY = (value) => 545 - 520 * normalize(value, [ys[0], ys.at(-1)]);
  Object.assign(context, { font: "22px system-ui, sans-serif", fillStyle: color("--muted"), strokeStyle: color("--line"), lineWidth: 2, textBaseline: "middle" });
  context.stroke(new Path2D([...xs.map((tick) => `M${toX(tick)} 25V545`), ...ys.map((tick) => `M90 ${toY(tick)}H1040`)].join("")));
  context.textAlign = "center";
  for (const tick of xs) context.fillText(label(tick), toX(tick), 575);
  context.textAlign = "right";
  for (const tick of ys) context.fillText(label(tick), 78, toY(tick));
  for (const prior of priors.toSorted((a, b) => (a.gtIndex === object) - (b.gtIndex === object))) {
    if (!Number.isFinite(prior[xKey] + prior[yKey])) continue;
    context.fillStyle = color(prior.gtIndex === object ? "--level-5" : "--accent");
    context.globalAlpha = prior.gtIndex === object ? 0.9 : 0.35;
    context.beginPath();
    context.arc(toX(prior[xKey]), toY(prior[yKey]), 6, 0, 2 * Math.PI);
    context.fill();
  }
}
