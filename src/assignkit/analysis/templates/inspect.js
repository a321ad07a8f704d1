// The viewer's state and controls. Text only ever enters the page through text nodes.

const LAYERS = {
  prior: "prior boxes", predicted: "predicted boxes", candidates: "candidates", references: "all references",
  ignored: "ignored priors", depressed: "depressed cells",
};
const state = {
  image: 0, object: 0, zoomed: false, stage: null, methods: new Set([DATA.ownName, ...SELECTED_METHODS]),
  level: -1, value: "=weight", progress: 0.5, layers: new Set(), axes: [[], []],
};
const getElement = (id) => document.getElementById(id);
const toggle = (set, item) => set.delete(item) || set.add(item);
const unique = (items) => [...new Set(items)];
const formatCount = (count, word) => `${count} ${word}${count === 1 ? "" : "s"}`;

function createElement(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function withRender(action) {
  return (event) => {
    action(event);
    render();
  };
}

// A row of buttons, each [content, pressed, action]. It hides if it has fewer than `minCount`.
function renderButtons(id, items, minCount = 2) {
  const row = getElement(id), focused = [...row.children].indexOf(document.activeElement);
  row.hidden = items.length < minCount;
  row.replaceChildren(...items.map(([content, pressed, action]) =>
    Object.assign(createElement("button", content), { ariaPressed: pressed, onclick: withRender(action) })));
  row.children[focused]?.focus();
}

function renderOptions(select, items, current, action) {
  select.replaceChildren();
  for (const [value, text] of items) select.add(new Option(text, value, false, value === current));
  select.onchange = withRender(() => action(select.value));
}

function createLegend([low, high]) {
  const bar = Object.assign(createElement("i"), { className: "ramp" });
  bar.style.background = `linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map((fraction) => getRampColor(fraction))})`;
  return [formatNumber(low), bar, formatNumber(high)];
}

const getSides = (box) => toOriented(box).slice(2, 4);
const getArea = ({ box }) => getSides(box).reduce((width, height) => width * height);
const describeObject = ({ label, box }) =>
  `class "${DATA.classes[label] ?? label}", ${getSides(box).map(Math.round).join("×")} px`;

// Start on an object of above-median size, which has positives on several levels.
function showImage(index) {
  const objects = DATA.images[index].objects;
  const rows = [...objects.keys()].filter((row) => objects[row].status !== "ignored").sort((a, b) => getArea(objects[a]) - getArea(objects[b]));
  Object.assign(state, { image: index, zoomed: false, object: rows[Math.floor(rows.length * 0.7)] ?? -1 });
}

// Without a grid, points are uninformative, so the boxes are shown by default.
function showStage(stage) {
  const hasGrid = DATA.images[0].views.find((view) => view.stage === stage).strides.length;
  Object.assign(state, { stage, level: -1, layers: new Set(hasGrid ? ["candidates", "depressed"] : ["prior", "predicted"]) });
}

function renderControls(image, available, views) {
  const own = views[0] ?? available[0], progressValues = unique(image.views.map((view) => view.progress).filter((at) => at !== null));
  const has = (name) => views.some((view) => name in view.layers || `${name}.0` in view.layers.positives.columns);
  renderButtons("images", DATA.images.map((other, index) => [other.element, other === image, () => showImage(index)]));
  renderButtons("stages", unique(image.views.map((view) => view.stage)).map((stage) => [stage, stage === state.stage, () => showStage(stage)]));
  renderButtons("methods", available.map(({ method }) => [method, views.some((view) => view.method === method), () => toggle(state.methods, method)]));
  renderButtons("levels", ["all", ...own.strides].map((text, index) => [text, index - 1 === state.level, () => (state.level = index - 1)]));
  renderButtons("progress", views.some((view) => view.progress !== null) ? progressValues.map((at) => [`${100 * at}%`, at === state.progress, () => (state.progress = at)]) : []);
  renderButtons("layers", Object.keys(LAYERS).filter(has).map((name) => [LAYERS[name], state.layers.has(name), () => toggle(state.layers, name)]), 1);
  renderOptions(getElement("value"), unique(views.flatMap(getValueKeys)).map((key) => [key, key.slice(1)]), state.value, (key) => (state.value = key));
  const objectOptions = image.objects.map((object, row) => [row, `object ${row + 1}, ${describeObject(object)}, ${object.status}`]);
  renderOptions(getElement("object"), objectOptions, state.object, (row) => Object.assign(state, { object: Number(row), zoomed: true }));
  getElement("zoom").ariaPressed = state.zoomed;
}

function renderPanel(image, view, longSide) {
  const viewport = drawPanel(image, view, state, longSide), counts = getCounts(view), priors = getPriors(view, "positives");
  viewport.canvas.onclick = withRender((event) => {
    const clicked = image.objects.filter(({ box }) => containsPoint(box, viewport.pointAt(event), 3 * viewport.unit));
    const smallest = clicked.sort((a, b) => getArea(a) - getArea(b))[0];
    Object.assign(state, smallest ? { object: image.objects.indexOf(smallest), zoomed: true } : { zoomed: false });
  });
  const caption = createElement("figcaption", createElement("b", view.method), createElement("br"));
  if (state.zoomed && state.object in counts) {
    const objectPriors = priors.filter((prior) => prior.gtIndex === state.object), key = getValueKeys(view).includes(state.value) ? state.value : "=weight";
    caption.append(formatCount(counts[state.object], "positive"), objectPriors.some((prior) => prior["=fallback"] > 0.5) ? ", fallback" : "");
    if (objectPriors.length) caption.append(` · ${key.slice(1)} `, ...createLegend(computeRange(objectPriors, key)));
  } else {
    const objectCounts = counts.filter((_, row) => image.objects[row].status !== "ignored"), unassignedCount = objectCounts.filter((count) => !count).length;
    caption.append(`${formatCount(view.layers.positives.total, "positive")} for ${formatCount(objectCounts.length, "object")}`, unassignedCount ? `, ${unassignedCount} unassigned` : "");
  }
  const isTruncated = image.objects.length < image.total || Object.entries(view.layers).some(([name, layer]) => getPriors(view, name).length < layer.total);
  if (isTruncated) caption.append(createElement("br"), "The priors with the lowest weights are omitted.");
  return createElement("figure", viewport.canvas, caption);
}

function renderMaps(image, view) {
  const object = image.objects[state.object];
  getElement("by-level").hidden = !(object && view?.strides.length);
  if (getElement("by-level").hidden) return;
  const priors = getPriors(view, "positives").filter((prior) => prior.gtIndex === state.object);
  const levels = view.strides.map((_, level) => priors.filter((prior) => prior.level === level));
  const weight = (levelPriors) => levelPriors.reduce((sum, prior) => sum + prior["=weight"], 0);
  const centerPrior = view.method === DATA.ownName && DATA.centerPriors[object.label];
  getElement("maps-note").textContent = `${describeObject(object)}, under ${view.method}. A square is a cell with a positive.${centerPrior ? " The white ellipse is its class's learned center prior." : ""}`;
  const ranges = getValueKeys(view).filter((key) => key !== "=fallback").map((key) => [key, computeRange(priors, key)]);
  const heads = ranges.map(([key, range]) => createElement("th", key.slice(1), createElement("small", ...createLegend(range))));
  const rows = levels.map((levelPriors, level) => {
    const fraction = `${Math.round((100 * weight(levelPriors)) / weight(priors)) || 0}% of the weight`, stride = view.strides[level];
    const head = createElement("th", `stride ${stride}`, createElement("small", formatCount(levelPriors.length, "positive")), createElement("small", fraction));
    const maps = ranges.map(([key, range]) => createElement("td", drawMap(image, object, levelPriors, key, range, stride, centerPrior)));
    return levelPriors.length ? createElement("tr", head, ...maps) : createElement("tr", createElement("th", `stride ${stride}`), createElement("td", "no positives"));
  });
  getElement("maps").replaceChildren(createElement("thead", createElement("tr", createElement("th"), ...heads)), createElement("tbody", ...rows));
}

function renderCharts(view) {
  const priors = view ? getPriors(view, "positives") : [];
  getElement("charts").hidden = !priors.length;
  if (!priors.length) return;
  const keys = getValueKeys(view), items = keys.map((key) => [key, key.slice(1)]);
  // Start with a weight that varies, against IoU and against a loss. Without one, one chart is shown.
  const varying = keys.filter((key) => new Set(computeExtent(priors, key)).size > 1);
  const weight = varying.findLast((key) => /^=(?!negative).*weight$/.test(key));
  const defaults = weight ? [[weight, "=IoU"], [weight, varying.findLast((key) => key.endsWith("loss")) ?? "=class score"]] : [["=class score", "=IoU"]];
  getElement("charts-note").textContent = `Each positive of this image under ${view.method}; those of the selected object are orange. IoU is that of the predicted box.`;
  document.querySelectorAll(".chart").forEach((chart, index) => {
    chart.style.visibility = defaults[index] ? "" : "hidden";
    if (!defaults[index]) return;
    const axes = defaults[index].map((key, axis) => (keys.includes(state.axes[index][axis]) ? state.axes[index][axis] : key));
    chart.querySelectorAll("select").forEach((select, axis) => renderOptions(select, items, axes[axis], (key) => (state.axes[index][axis] = key)));
    drawChart(chart.querySelector("canvas"), priors, axes[1], axes[0], state.object);
  });
}

function render() {
  const image = DATA.images[state.image];
  const available = image.views.filter((view) => view.stage === state.stage && (view.progress ?? state.progress) === state.progress);
  const enabled = available.filter((view) => state.methods.has(view.method)), views = enabled.length ? enabled : available.slice(0, 1);
  renderControls(image, available, views);
  getElement("panels").replaceChildren(...views.map((view) => renderPanel(image, view, views.length > 2 ? 760 : 1240)));
  renderMaps(image, views[0]);
  renderCharts(views[0]);
}

Promise.all(DATA.images.map((image) => {
  image.element = Object.assign(new Image(), { src: image.uri, alt: image.name, title: image.name });
  return image.element.decode();
})).then(() => {
  getElement("zoom").onclick = withRender(() => (state.zoomed = !state.zoomed));
  for (const link of document.querySelectorAll("[data-target]")) {
    link.onclick = withRender(() => {
      const [image, object] = link.dataset.target.split(",").map(Number);
      Object.assign(state, { image, object, zoomed: true });
      getElement("viewer").scrollIntoView();
    });
  }
  showImage(0);
  const views = DATA.images[0].views;
  showStage((views.find((view) => SELECTED_METHODS.includes(view.method)) ?? views.findLast((view) => !view.strides.length) ?? views[0]).stage);
  render();
});
