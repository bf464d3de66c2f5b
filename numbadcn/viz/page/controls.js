// The page's state, and what changes it. Pins are places in the image, so they outlast a change of layer.
const element = (id) => document.getElementById(id);
const view = { layer: data.layers.length - 1, group: -1, item: 0, step: data.steps.length - 1, map: "", trace: false };
const pictures = data.images.map((src) => Object.assign(new Image(), { src }));
const pins = [];
let focus = data.imageSize.map((side) => (side - 1) / 2), map = null, camera = null;

/** What is drawn for the output at a place, in the image's pixels. */
function marksAt(place, number, label) {
  const layer = data.layers[view.layer], pixel = outputAt(layer, place), own = tapsOf(view, view.layer, pixel);
  const colourOf = (index) => data.colours[index % data.colours.length];
  const marks = { pixel, own, label, colour: colourOf(number), centre: centreOf(layer, pixel), taps: [], traced: [], read: [] };
  marks.pitch = data.imageSize[1] / layer.inputSize[1];
  if (view.trace) {
    const { index, points } = traceFrom(view, pixel);
    const peak = points.reduce((most, point) => Math.max(most, point.weight), 0) || 1;
    marks.reached = data.layers[index].name;
    marks.traced = points
      .map(({ moved, weight }) => ({ place: toImage(data.layers[index], folded(data.layers[index], moved)), share: weight / peak }))
      .sort((a, b) => a.share - b.share);
    return marks;
  }
  if (layer.rule) // under the default, the dots say it all
    marks.read = footprint(layer, own).map(({ pixel, weight }) => {
      const [low, high] = [-0.5, 0.5].map((edge) => toImage(layer, pixel.map((at) => at + edge)));
      return { pixel, weight, low, high };
    });
  marks.taps = own.map(({ plain, moved, mask, group }) => ({
    kind: isOutside(layer, moved) ? "outside" : moved.some(Number.isNaN) ? "undefined" : "moved",
    plain: toImage(layer, plain),
    moved: toImage(layer, moved),
    colour: colourOf(own.length > layer.taps.length ? group : number),
    mask,
  }));
  return marks;
}

function describe(marks) {
  const layer = data.layers[view.layer], figures = measure(layer, marks.own);
  const px = (value) => `${Number(value.toPrecision(3))} px`;
  const outside = marks.own.filter((tap) => isOutside(layer, tap.moved)).length;
  const rows = [["Mean offset", px(figures.size)], ["Mean mask", figures.mask.toFixed(2)]];
  if (layer.taps.length > 1) rows.push(["Effective dilation", px(figures.dilation)]);
  rows.push(["Taps outside", `${outside} of ${marks.own.length}`], ["Input map", layer.inputSize.join(" × ")]);
  if (marks.read.length) rows.push(["Pixels read", `${marks.read.length}; blue ones are subtracted`]);
  if (view.trace) rows.push(["Traced", `${marks.traced.length} points in ${marks.reached}`]);
  element("heading").textContent = `${layer.name} at (${marks.pixel.join(", ")})`;
  const cell = (textContent, index) => Object.assign(document.createElement(index ? "dd" : "dt"), { textContent });
  element("figures").replaceChildren(...rows.flatMap((row) => row.map(cell)));
}

function paintLoupe(marks, picture) {
  const points = [marks.centre, ...marks.traced.map((point) => point.place)];
  for (const tap of marks.taps) points.push(tap.plain, ...(tap.kind === "moved" ? [tap.moved] : []));
  const bound = (pick, pad) => [0, 1].map((axis) => points.reduce((at, point) => pick(at, point[axis]), points[0][axis]) + pad);
  const margin = marks.pitch * (marks.read.length ? 1 + around(data.layers[view.layer], [0, 0])[1].indices.length / 2 : 1);
  const close = aim(element("loupe"), bound(Math.min, -margin), bound(Math.max, margin), 14);
  paintBackdrop(close, view, picture, null);
  paintMarks(close, marks, true);
}

function paint() {
  const picture = pictures[Math.min(view.item, pictures.length - 1)], marks = marksAt(focus, pins.length);
  camera = aim(element("view"), [-0.5, -0.5], data.imageSize.map((side) => side - 0.5), 26);
  paintBackdrop(camera, view, picture, map);
  const pinned = pins.map((place, number) => paintMarks(camera, marksAt(place, number, String(number + 1))));
  const onPin = pins.findIndex((place) => sameOutput(place, focus));
  const drawn = onPin < 0 ? paintMarks(camera, marks) : pinned[onPin];
  paintLoupe(onPin < 0 ? marks : marksAt(focus, onPin), picture);
  describe(marks);
  element("clear").disabled = !pins.length;
  window.painted = { pixel: marks.pixel, read: marks.read, drawn, pinned, origin: camera.toCanvas([0, 0]), zoom: camera.zoom };
}

function offer(id, choices, value) {
  element(id).replaceChildren(...choices.map(([text, choice]) => new Option(text, choice)));
  element(id).value = value;
  element(id).parentElement.hidden = choices.length < 2;
}

/** Bring the controls and the map up to date with `view`. */
function refresh() {
  const layer = data.layers[view.layer], step = data.steps[view.step];
  if (view.group >= layer.groups || layer.groups === 1) view.group = -1;
  view.item = Math.min(view.item, layer.items - 1);
  const numbered = (count) => range(count).map((index) => [String(index), index]);
  offer("layer", data.layers.map(({ name }, index) => [name, index]), view.layer);
  offer("group", layer.groups > 1 ? [["all", -1], ...numbered(layer.groups)] : [], view.group);
  offer("item", numbered(layer.items), view.item);
  element("step-label").textContent = step.label;
  map = view.map ? paintMap(view) : null;
  element("scale").hidden = !map;
  paintKey(element("key"), view.map);
  element("key-text").textContent = `0 to ${Number(mapTop(layer, view.map).toPrecision(3))}${view.map === "mask" ? "" : " px"}`;
  const problems = step.layers.flatMap(({ problem }, index) => (problem ? [`${data.layers[index].name}: ${problem}`] : []));
  element("notes").textContent = [...problems, ...data.notes].join("\n");
  paint();
}

function sameOutput(a, b) {
  const layer = data.layers[view.layer];
  return String(outputAt(layer, a)) === String(outputAt(layer, b));
}

function togglePin() {
  const found = pins.findIndex((place) => sameOutput(place, focus));
  if (found < 0) pins.push(focus);
  else pins.splice(found, 1);
}

function follow(event) {
  const box = element("view").getBoundingClientRect();
  const place = camera.toImage([event.clientY - box.top, event.clientX - box.left]);
  focus = centreOf(data.layers[view.layer], outputAt(data.layers[view.layer], place));
}

function press(event) {
  const layer = data.layers[view.layer];
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (move) focus = centreOf(layer, keptPixel(layer, outputAt(layer, focus).map((at, axis) => at + move[axis] * layer.every)));
  else if (event.key === "Enter") togglePin();
  else if (event.key === "Escape") pins.length = 0;
  else return;
  event.preventDefault();
}

function start() {
  const on = (id, name, change, after) => element(id).addEventListener(name, (event) => (change(event), after()));
  Object.assign(element("step"), { max: view.step }).value = view.step;
  element("step").parentElement.hidden = data.steps.length < 2;
  element("trace").parentElement.hidden = data.layers.length < 2;
  for (const id of ["layer", "group", "item", "step"]) on(id, "input", (event) => (view[id] = Number(event.target.value)), refresh);
  on("map", "input", (event) => (view.map = event.target.value), refresh);
  on("trace", "input", (event) => (view.trace = event.target.checked), paint);
  on("clear", "click", () => (pins.length = 0), paint);
  on("view", "pointermove", follow, paint);
  on("view", "pointerdown", (event) => event.button === 0 && (follow(event), togglePin()), paint);
  on("view", "keydown", press, paint);
  refresh();
  new ResizeObserver(paint).observe(element("stage"));
}

Promise.all(pictures.map((picture) => new Promise((resolve) => (picture.onload = resolve)))).then(start);
