// The page's state, and what changes it. The focus and the pins are spots: places in the image, which outlast a
// change of layer, and which keep their query in layers with as many.
const firstBad = problemsAt(data.steps.length - 1).findIndex(Boolean), firstProblem = problemsAt(data.steps.length - 1)[firstBad];
const view = { layer: firstBad < 0 ? (data.fields[0]?.layer ?? data.layers.length - 1) : firstBad, step: data.steps.length - 1 };
Object.assign(view, { group: -1, level: -1, item: firstProblem?.item ?? ownersOf(view)?.find((owner) => owner >= 0) ?? 0, map: "", trace: false, first: 0, picture: 0, frame: 0 });
const pictures = data.images.map((src) => Object.assign(new Image(), { src }));
const fieldPictures = data.fields.flatMap((field) => Object.values(field.over).filter(Boolean));
for (const each of fieldPictures) each.picture = Object.assign(new Image(), { src: each.image });
const pins = [], knownMarks = remembering(24), knownMaps = remembering(64), knownFirsts = remembering(64), still = remembering(1);
let focus = { place: fromShares([0.5, 0.5]) }, map = null, camera = null, wantsTrace = data.fields.length > 0;
let chosen = null; // the spot that was last pinned or chosen by keys, to which the focus goes back when the pointer leaves

const present = () => reading(view, view.layer);
const outputOf = (spot) => outputAt(view, present(), spot);
const pinAt = (spot) => pins.findIndex((pin) => String(outputOf(pin)) === String(outputOf(spot)));
const picture = () => pictures[view.picture];

function spotOf(pixel, read = present()) {
  const place = centreOf(read, pixel).map((at, axis) => (Number.isFinite(at) ? at : focus.place[axis]));
  return read.layer.isMap ? { place } : { place, query: pixel[1], queries: read.layer.outputSize[1] };
}

/** What is drawn for one output, in the image's pixels. */
function marksOf(pixel) {
  const read = present(), { layer } = read, own = tapsOf(read, pixel), at = read.at(pixel);
  const marks = { pixel, own, centre: isApart(view) ? [NaN, NaN] : centreOf(read, pixel), bins: [], taps: [], traced: [], read: [], leastPeak: Number(layer.isMap) };
  marks.pitch = imageSize[1] / layer.inputSize[1];
  const field = data.fields.find((each) => String([each.layer, 0, each.output]) === String([view.layer, view.item, pixel]));
  marks.field = field?.over[view.frame] && { ...field.over[view.frame], extent: field.extent };
  if (isOfAnotherItem(view, pixel)) return marks; // a pin on a box of another item
  if (read.boxes && Number.isFinite(read.boxes[at]) && !isApart(view)) marks.box = [0, 1].map((corner) => fromShares(read.pair(read.boxes, corner, at)));
  if (view.trace) {
    const { first, points, isShort, elsewhere } = traceFrom(view, pixel);
    const peak = points.reduce((most, point) => Math.max(most, point.weight), 0) || 1;
    marks.traced = points.map((point) => ({ ...point, share: point.weight / peak || 0 })).sort((a, b) => a.share - b.share);
    return { ...marks, reached: data.layers[first].name, isShort, elsewhere };
  }
  if (layer.rule) // under the default, the dots say it all
    marks.read = footprint(layer, own).map(({ pixel, size, weight }) => {
      const [low, high] = [-0.5, 0.5].map((edge) => toImage(size, pixel.map((at) => at + edge)));
      return { pixel, size, weight, low, high };
    });
  if (layer.bins && marks.box) {
    const sides = layer.bins.map((count, axis) => (marks.box[1][axis] - marks.box[0][axis]) / count);
    marks.bins = own.map((tap) => [-0.5, 0.5].map((edge) => toImage(tap.size, tap.moved).map((at, axis) => at + edge * sides[axis])));
  }
  marks.taps = own.map((tap) => ({
    ...tap,
    kind: isOutside(layer, tap) ? "outside" : tap.moved.some(Number.isNaN) ? "undefined" : "moved",
    plain: toImage(tap.size, tap.plain),
    moved: toImage(tap.size, tap.moved),
  }));
  return marks;
}

/** Those of a spot, in the colour of pin `number` unless they have several groups. */
function marksAt(spot, number) {
  const pixel = outputOf(spot), marks = knownMarks([{ ...view, map: "" }, pixel], () => marksOf(pixel)), byGroup = present().groups.length > 1;
  const taps = marks.taps.map((tap) => ({ ...tap, colour: colourOf(byGroup ? tap.group : number) }));
  return { ...marks, taps, colour: colourOf(number), label: number < pins.length && String(number + 1) };
}

/** What stays while the pointer moves. */
function paintStill(camera) {
  paintBackdrop(camera, view, picture(), map);
  return pins.map((spot, number) => paintMarks(camera, marksAt(spot, number)));
}

function paintLoupe(marks) {
  const [low, high] = boundsOf(marks), margin = marks.pitch;
  const close = aim(element("loupe"), low.map((at) => at - margin), high.map((at) => at + margin), 14);
  paintBackdrop(close, view, picture(), null);
  paintMarks(close, marks, true);
  return [[0, 0], close.size].map(close.toImage);
}

function paint() {
  const onPin = pinAt(focus), marks = marksAt(focus, onPin < 0 ? pins.length : onPin), ratio = window.devicePixelRatio;
  camera = aim(element("view"), ...data.layers[view.layer].bounds.map(fromShares), 14);
  const { canvas, pinned } = still([view, pins, camera.size, ratio], () => {
    const canvas = make("canvas");
    return { canvas, pinned: paintStill({ ...camera, brush: canvasBrush(penFor(canvas, camera.size, ratio)) }) };
  });
  camera.pen.drawImage(canvas, 0, 0, canvas.width / ratio, canvas.height / ratio);
  const drawn = onPin < 0 ? paintMarks(camera, marks) : pinned[onPin];
  const loupe = paintLoupe(marks);
  describe(view, marks);
  element("pin").textContent = onPin < 0 ? "Pin" : "Unpin";
  element("clear").disabled = !pins.length;
  window.painted = { pixel: marks.pixel, read: marks.read, bins: marks.bins, loupe, drawn, pinned, origin: camera.toCanvas([0, 0]), zoom: camera.zoom };
}

/** Choose the picture: the layer's own, or that of the layer where its trace ends. Spots keep their places on it. */
function choosePicture() {
  view.first = view.trace ? knownFirsts([view.layer, view.step, view.item, view.group, view.level], () => firstTraced(view)) : view.layer;
  const read = reading(view, view.first), before = imageSize;
  [view.picture, view.frame] = [read.pictures[read.item], read.frames[read.item]];
  imageSize = data.imageSizes[view.picture];
  for (const spot of new Set([focus, chosen ?? focus, ...pins])) spot.place = rescale(spot.place, before, imageSize);
}

/** Bring the controls and the map up to date with `view`. */
function refresh() {
  const layer = data.layers[view.layer];
  if (view.group >= layer.groups || layer.groups === 1) view.group = -1;
  if (!(layer.sizes?.length > Math.max(view.level, 1))) view.level = -1;
  view.item = Math.min(view.item, layer.items - 1);
  view.trace = wantsTrace && canTrace(layer);
  choosePicture();
  if (isOfAnotherItem(view, outputOf(focus))) [focus, chosen] = [{ place: focus.place }, null];
  map = view.map && layer.isMap && !isApart(view) ? knownMaps([view.layer, view.step, view.item, view.group, view.map], () => paintMap(present(), view.map)) : null;
  showControls(view);
  showKeys(view, Boolean(map));
  showNotes(view);
  paint();
}

/** The picture without the bare canvas beside it, over a caption. */
function save(kind) {
  const [[top, left], [bottom, right]] = data.layers[view.layer].bounds.map((corner) => camera.toCanvas(fromShares(corner)));
  const size = [Math.round(bottom - top + 28), Math.max(Math.round(right - left + 28), 300)], marks = marksAt(focus, pinAt(focus) < 0 ? pins.length : pinAt(focus));
  const lines = captionOf(view, marks, Boolean(map), size[1]), key = element("key"), keyHeight = map ? key.height : 0;
  const whole = [size[0] + 18 * lines.length + Math.max(keyHeight, 10), size[1]], shift = [14 - top, (size[1] - right - left) / 2];
  download(kind, whole, (brush) => {
    const own = { ...camera, brush, size, toCanvas: (point) => camera.toCanvas(point).map((at, axis) => at + shift[axis]) };
    brush.box([0, 0], whole, "#12151b");
    paintStill(own);
    if (pinAt(focus) < 0) paintMarks(own, marks);
    brush.box([size[0], 0], whole, "#12151b");
    lines.forEach((line, row) => line.forEach(({ words, colour, left }) => brush.text([size[0] + 18 * row + 14, left], words, colour)));
    const keyTop = size[0] + 18 * lines.length - 13;
    if (map) brush.picture([keyTop, 12], [keyTop + keyHeight, 12 + key.width], key, 1);
  });
}

function togglePin() {
  const found = pinAt(focus);
  if (found < 0) pins.push(spotOf(outputOf(focus)));
  else pins.splice(found, 1);
  chosen = pins.at(-1) ?? null;
}

function clearPins() {
  if (pins.includes(chosen)) chosen = null;
  pins.length = 0;
}

/** Go to an output and keep it. A box takes the view to its own item. */
function choose(pixel) {
  const owner = ownersOf(view)?.[pixel[1]];
  if (owner < 0) return;
  view.item = owner ?? view.item;
  chosen = focus = spotOf(pixel);
  if (owner !== undefined) refresh();
}

/** Move the focus to an output, and say whether it was elsewhere. */
function moveTo(pixel) {
  const hasMoved = String(pixel) !== String(outputOf(focus));
  focus = spotOf(pixel);
  return hasMoved;
}

function follow(event) {
  const box = element("view").getBoundingClientRect();
  return moveTo(outputOf({ place: camera.toImage([event.clientY - box.top, event.clientX - box.left]) }));
}

function press(event) {
  const layer = data.layers[view.layer];
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  const steps = layer.isMap ? move : move && [0, sum(move)];
  if (move) choose(keptPixel(layer, outputOf(focus).map((at, axis) => at + steps[axis] * layer.every)));
  else if (event.key === "Enter") togglePin();
  else if (event.key === "Escape") clearPins();
  else return;
  event.preventDefault();
}

function start() {
  const on = (id, name, change, after) => element(id).addEventListener(name, (event) => (change(event), after?.()));
  const isMouse = (event) => event.pointerType === "mouse";
  element("step").max = view.step;
  element("steps").hidden = data.steps.length < 2;
  reserveRoom();
  markBadSteps();
  pins.push(...data.fields.map(({ layer, output }) => spotOf(output, reading({ ...view, item: 0 }, layer))));
  chosen = firstProblem?.output ? spotOf(keptPixel(data.layers[view.layer], firstProblem.output)) : (pins[0] ?? null);
  focus = chosen ?? focus;
  for (const id of ["layer", "group", "level", "item", "step"]) on(id, "input", (event) => (view[id] = Number(event.target.value)), refresh);
  on("map", "input", (event) => (view.map = event.target.value), refresh);
  on("trace", "input", (event) => (wantsTrace = event.target.checked), refresh);
  on("query", "input", ({ target }) => {
    const typed = target.value;
    if (!typed) return;
    choose(keptPixel(data.layers[view.layer], [0, Math.floor(target.valueAsNumber)]));
    paint();
    target.value = typed; // which may be the start of a longer number
  });
  on("query", "blur", (event) => (event.target.value = outputOf(focus)[1]));
  on("pin", "click", togglePin, paint);
  on("clear", "click", clearPins, paint);
  for (const kind of ["svg", "png"]) on(`save-${kind}`, "click", () => save(kind));
  on("view", "pointermove", (event) => follow(event) && paint());
  on("view", "pointerdown", (event) => event.button === 0 && (follow(event), isMouse(event) && togglePin()), paint);
  on("view", "pointerleave", (event) => isMouse(event) && (focus = chosen ?? focus), paint);
  on("view", "keydown", press, paint);
  addEventListener("pageshow", () => setTimeout(refresh)); // after Back, a browser may fill the controls as they were
  refresh();
  new ResizeObserver(paint).observe(element("stage"));
}

Promise.all([...pictures, ...fieldPictures.map((each) => each.picture)].map((each) => new Promise((resolve) => (each.onload = resolve)))).then(start);
