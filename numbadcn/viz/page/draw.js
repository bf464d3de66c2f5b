// Painting. A camera takes a point of the image to a point of a canvas, and holds a brush.
const RAMP = [[13, 8, 66], [106, 23, 110], [188, 55, 84], [243, 120, 25], [252, 240, 130]];
const MOST_QUERY_DOTS = 1500;
const colourOf = (index) => data.colours[index % data.colours.length];

function rampColour(share) {
  const at = clamp(share, 0, 1) * (RAMP.length - 1), low = Math.min(Math.floor(at), RAMP.length - 2);
  return RAMP[low].map((value, channel) => value + (RAMP[low + 1][channel] - value) * (at - low));
}

/** Hue for direction, as in plot_direction, and brightness for length: black is at rest. */
function wheelColour([dy, dx], fastest) {
  const hue = (Math.atan2(dy, dx) / Math.PI) * 3 + 6, value = 255 * Math.min(Math.hypot(dy, dx) / fastest, 1);
  return [5, 3, 1].map((turn) => (turn + hue) % 6).map((at) => value * (1 - 0.85 * clamp(Math.min(at, 4 - at), 0, 1)));
}

function paintPixels(canvas, [height, width], colourAt) {
  Object.assign(canvas, { width, height });
  const pixels = new ImageData(width, height);
  for (let y = 0; y < height; y++)
    for (let x = 0; x < width; x++) {
      const colour = colourAt(y, x), at = 4 * (y * width + x);
      if (colour) for (let channel = 0; channel < 4; channel++) pixels.data[at + channel] = colour[channel] ?? 255;
    }
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

function paintMap(read, name) {
  const [low, high] = read.ranges[name], size = keptSize(read.layer);
  return paintPixels(document.createElement("canvas"), size, (y, x) => {
    const values = (name === "direction" ? ["dy", "dx"] : [name]).map((each) => measure(read, each, y * size[1] + x));
    if (values.some(Number.isNaN)) return null;
    return name === "direction" ? wheelColour(values, high) : rampColour((values[0] - low) / (high - low));
  });
}

function paintKey(canvas, name) {
  if (name !== "direction") return paintPixels(canvas, [10, 110], (_, x) => rampColour(x / 109));
  return paintPixels(canvas, [45, 45], (y, x) => Math.hypot(y - 22, x - 22) <= 22 && wheelColour([y - 22, x - 22], 22));
}

/** Clear a canvas, and aim a camera so that the box from `low` to `high` fills it. */
function aim(canvas, low, high, margin) {
  const size = [canvas.clientHeight, canvas.clientWidth], pen = penFor(canvas, size, window.devicePixelRatio);
  const zoom = Math.min(...size.map((side, axis) => Math.max(side - 2 * margin, 1) / (high[axis] - low[axis])));
  const origin = size.map((side, axis) => side / 2 - (zoom * (low[axis] + high[axis])) / 2);
  return {
    pen, zoom, size, brush: canvasBrush(pen),
    toCanvas: (point) => point.map((at, axis) => origin[axis] + zoom * at),
    toImage: (point) => point.map((at, axis) => (at - origin[axis]) / zoom),
  };
}

function layOverImage({ brush, toCanvas }, picture, opacity) {
  brush.picture(toCanvas(fromShares([0, 0])), toCanvas(fromShares([1, 1])), picture, opacity);
}

/** Whether the layer's outputs lie on another picture than the one that its trace is drawn on. */
function isApart(view) {
  const read = reading(view, view.layer);
  return read.frames[read.item] !== view.frame;
}

function paintBackdrop(camera, view, picture, map) {
  const read = reading(view, view.layer), { layer } = read;
  layOverImage(camera, picture, view.trace || !layer.isMap ? 0.6 : 0.9);
  const corner = (outputs) => camera.toCanvas(centreOf(read, outputs.map((at) => (at - 0.5) * layer.every)));
  if (isApart(view)) return;
  if (map) camera.brush.picture(corner([0, 0]), corner(keptSize(layer)), map, 0.62);
  if (!layer.isMap && layer.outputSize[1] <= MOST_QUERY_DOTS)
    for (const { place } of queriesOf(view, read)) camera.brush.dot(camera.toCanvas(place), 1.5, "rgba(255,255,255,0.55)");
}

/** Shorten a line that leaves the canvas, so that its end can be marked at the edge. */
function withinCanvas(camera, start, end) {
  if (end.every((at, axis) => at >= 0 && at <= camera.size[axis])) return end;
  const move = end.map((at, axis) => clamp(at - start[axis], -1e9, 1e9) || 0);
  const shares = move.map((step, axis) => (step ? ((step < 0 ? 8 : camera.size[axis] - 8) - start[axis]) / step : 1));
  return start.map((at, axis) => at + move[axis] * clamp(Math.min(...shares), 0, 1));
}

function cross(brush, [y, x], arm) {
  for (const lean of [arm, -arm]) brush.line([y - arm, x - lean], [y + arm, x + lean], data.outsideColour, arm / 2);
}

function paintTaps(camera, marks, scale) {
  const { brush } = camera, peak = Math.max(marks.leastPeak, ...marks.taps.map(({ mask }) => (Number.isFinite(mask) ? Math.abs(mask) : 0)));
  const taps = marks.taps.map((tap) => {
    const start = camera.toCanvas(tap.plain), truth = camera.toCanvas(tap.moved), end = withinCanvas(camera, start, truth);
    return { ...tap, start, end, isCut: end !== truth };
  });
  const shown = taps.filter(({ start }) => start.every(Number.isFinite)), line = (marks.leastPeak ? 1.2 : 0.7) * scale;
  for (const { start, end, colour, isCut } of shown) {
    brush.line(start, end, "rgba(0,0,0,0.44)", line + 1.6, isCut);
    brush.line(start, end, colour, line, isCut);
    brush.box(...[-2.5, 2.5].map((edge) => start.map((at) => at + edge * scale)), null, "rgba(255,255,255,0.75)", 1);
  }
  for (const { kind, end, mask, colour, isCut } of shown) {
    const radius = 5 * scale * Math.sqrt(clamp(Math.abs(mask) / peak || 0, 0.03, 1));
    if (kind === "outside") cross(brush, end, 4 * scale);
    else if (kind === "undefined" || !Number.isFinite(mask)) brush.text([end[0] + 4, end[1] - 3], "?", data.outsideColour);
    else if (!isCut) brush.dot(end, radius, ...(mask < 0 ? ["#000", colour, 3] : [colour, "#000", 2]));
  }
  return taps.map(({ kind, end }) => ({ kind, canvas: end }));
}

/** Paint one output's marks, and return where on the canvas each point went. */
function paintMarks(camera, marks, close) {
  const { brush, toCanvas } = camera, scale = close ? 1.35 : clamp(Math.sqrt(camera.zoom * marks.pitch) / 3, 0.55, 1.35);
  if (marks.field) layOverImage(camera, marks.field.picture, 0.85);
  if (marks.box) brush.box(...marks.box.map(toCanvas), null, "#fff", 1.5);
  const peak = marks.read.reduce((most, { weight }) => Math.max(most, Math.abs(weight)), 0);
  for (const { low, high, weight } of marks.read) {
    const opacity = 0.12 + 0.5 * Math.sqrt(Math.abs(weight) / peak || 0);
    brush.box(toCanvas(low), toCanvas(high), `rgba(${weight < 0 ? "60,130,255" : "255,70,50"},${opacity})`);
  }
  for (const bin of marks.bins) brush.box(...bin.map(toCanvas), null, "rgba(255,255,255,0.8)", 0.8);
  const traceScale = clamp(6 / marks.traced.length ** 0.25, 0.75, 1.4) * Math.max(scale, 0.9);
  const traced = marks.traced.map(({ place, share, inside }) => {
    const at = toCanvas(place);
    if (inside) brush.dot(at, (1.8 + 1.2 * Math.sqrt(share)) * traceScale, `rgb(255,${Math.round(50 + 190 * share)},40)`, "#000", 0.8);
    else if (at.every((each, axis) => each >= 0 && each <= camera.size[axis])) cross(brush, at, 1.5 * scale);
    return { kind: inside ? "traced" : "outside", canvas: at };
  });
  const drawn = [...traced, ...paintTaps(camera, marks, scale)], [y, x] = toCanvas(marks.centre);
  if (!marks.taps.length && Number.isFinite(y + x)) brush.dot([y, x], 4, data.unitColour, "#000", 2);
  if (marks.label && !close && Number.isFinite(y + x)) {
    const top = drawn.reduce((least, mark) => (mark.canvas[0] < least ? mark.canvas[0] : least), y);
    brush.text([Math.max(top - 10, 12), x - 4], marks.label, marks.colour);
  }
  return drawn;
}

/** The box around some marks, short of any that lie far outside the image. */
function boundsOf(marks) {
  const reach = Math.max(...imageSize.map((side) => side / 4), 4 * marks.pitch);
  const isNear = (point) => point.every((at, axis) => at > -reach && at < imageSize[axis] + reach);
  const places = [marks.centre, ...(marks.box ?? []), ...(marks.field?.box.map(fromShares) ?? [])];
  const points = [...places, ...marks.bins.flat(), ...marks.read.flatMap(({ low, high }) => [low, high]), ...marks.traced.map(({ place }) => place), ...marks.taps.flatMap((tap) => [tap.plain, tap.moved])].filter(isNear);
  if (!points.length) points.push(fromShares([0, 0]), fromShares([1, 1]));
  return [Math.min, Math.max].map((pick) => [0, 1].map((axis) => points.reduce((at, point) => pick(at, point[axis]), points[0][axis])));
}
