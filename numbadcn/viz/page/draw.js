// Painting. A camera takes a point of the image to a point of a canvas.
const RAMP = [[13, 8, 66], [106, 23, 110], [188, 55, 84], [243, 120, 25], [252, 240, 130]];

function rampColour(share) {
  const at = clamp(share, 0, 1) * (RAMP.length - 1), low = Math.min(Math.floor(at), RAMP.length - 2);
  return RAMP[low].map((value, channel) => value + (RAMP[low + 1][channel] - value) * (at - low));
}

/** Hue for direction, as in plot_direction, and brightness for length: black is at rest. */
function wheelColour([dy, dx], fastest) {
  const hue = (Math.atan2(dy, dx) / Math.PI) * 3 + 6, value = 255 * Math.min(Math.hypot(dy, dx) / fastest, 1);
  return [5, 3, 1].map((turn) => (turn + hue) % 6).map((at) => value * (1 - 0.85 * clamp(Math.min(at, 4 - at), 0, 1)));
}

const mapTop = (layer, map) => layer.mapTops[map] ?? 1;

function paintPixels(canvas, [height, width], colourAt) {
  Object.assign(canvas, { width, height });
  const pixels = new ImageData(width, height);
  for (let y = 0; y < height; y++)
    for (let x = 0; x < width; x++) {
      const colour = colourAt(y, x);
      if (colour) pixels.data.set([...colour, 255], 4 * (y * width + x));
    }
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

function paintMap(view) {
  const layer = data.layers[view.layer], top = mapTop(layer, view.map);
  return paintPixels(document.createElement("canvas"), keptSize(layer), (y, x) => {
    const value = measure(layer, tapsOf(view, view.layer, [y * layer.every, x * layer.every]))[view.map];
    if ([value].flat().some(Number.isNaN)) return null;
    return view.map === "direction" ? wheelColour(value, top) : rampColour(value / top);
  });
}

function paintKey(canvas, map) {
  if (map !== "direction") return paintPixels(canvas, [10, 110], (_, x) => rampColour(x / 109));
  paintPixels(canvas, [45, 45], (y, x) => Math.hypot(y - 22, x - 22) <= 22 && wheelColour([y - 22, x - 22], 22));
}

/** Clear a canvas, and aim a camera so that the box from `low` to `high` fills it. */
function aim(canvas, low, high, margin) {
  const size = [canvas.clientHeight, canvas.clientWidth], ratio = window.devicePixelRatio;
  [canvas.height, canvas.width] = size.map((side) => Math.round(side * ratio));
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  const zoom = Math.min(...size.map((side, axis) => Math.max(side - 2 * margin, 1) / (high[axis] - low[axis])));
  const origin = size.map((side, axis) => side / 2 - (zoom * (low[axis] + high[axis])) / 2);
  return {
    pen, zoom, size,
    toCanvas: (point) => point.map((at, axis) => origin[axis] + zoom * at),
    toImage: (point) => point.map((at, axis) => (at - origin[axis]) / zoom),
  };
}

function lay(camera, picture, low, high, opacity) {
  const [top, left] = camera.toCanvas(low), [bottom, right] = camera.toCanvas(high);
  Object.assign(camera.pen, { globalAlpha: opacity, imageSmoothingEnabled: right - left < 2.5 * picture.width });
  camera.pen.drawImage(picture, left, top, right - left, bottom - top);
  camera.pen.globalAlpha = 1;
}

function paintBackdrop(camera, view, picture, map) {
  lay(camera, picture, [-0.5, -0.5], data.imageSize.map((side) => side - 0.5), view.trace ? 0.6 : 0.9);
  if (!map) return;
  const layer = data.layers[view.layer], edge = (at) => (at - 0.5) * layer.every;
  lay(camera, map, centreOf(layer, [0, 0].map(edge)), centreOf(layer, keptSize(layer).map(edge)), 0.62);
}

function stroke(pen, colour, width, ...corners) {
  pen.beginPath();
  for (const [y, x] of corners) pen.lineTo(x, y);
  Object.assign(pen, { strokeStyle: colour, lineWidth: width, lineCap: "round" }).stroke();
}

function dot(pen, [y, x], radius, colour, outlined) {
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  if (outlined) Object.assign(pen, { strokeStyle: "#000", lineWidth: 2 }).stroke();
  Object.assign(pen, { fillStyle: colour }).fill();
}

/** Shorten a line that leaves the canvas, so that its end can be marked at the edge. */
function withinCanvas(camera, start, end) {
  const move = end.map((at, axis) => clamp(at - start[axis], -1e9, 1e9) || 0);
  const shares = move.map((step, axis) => (step ? ((step < 0 ? 8 : camera.size[axis] - 8) - start[axis]) / step : 1));
  return start.map((at, axis) => at + move[axis] * clamp(Math.min(...shares), 0, 1));
}

/** Paint one output's marks, and return where on the canvas each point went. */
function paintMarks(camera, marks, close) {
  const { pen } = camera, scale = close ? 1.35 : clamp(Math.sqrt(camera.zoom * marks.pitch) / 3, 0.55, 1.35);
  const peak = marks.read.reduce((most, { weight }) => Math.max(most, Math.abs(weight)), 0);
  for (const { low, high, weight } of marks.read) {
    const [top, left] = camera.toCanvas(low), [bottom, right] = camera.toCanvas(high);
    pen.fillStyle = `rgba(${weight < 0 ? "60,130,255" : "255,70,50"},${0.12 + 0.5 * Math.sqrt(Math.abs(weight) / peak || 0)})`;
    pen.fillRect(left, top, right - left, bottom - top);
  }
  const drawn = marks.traced.map(({ place, share }) => {
    const at = camera.toCanvas(place);
    dot(pen, at, (1.3 + 1.5 * Math.sqrt(share)) * scale, `rgba(255,${Math.round(50 + 190 * share)},40,0.85)`);
    return { kind: "traced", canvas: at };
  });
  const taps = marks.taps.map((tap) => {
    const start = camera.toCanvas(tap.plain);
    return { ...tap, start, end: withinCanvas(camera, start, camera.toCanvas(tap.moved)) };
  });
  for (const { start, end, colour } of taps) {
    stroke(pen, "#00000070", 1.2 * scale + 2, start, end);
    stroke(pen, colour, 1.2 * scale, start, end);
    Object.assign(pen, { strokeStyle: "#ffffffc0", lineWidth: 1 });
    pen.strokeRect(start[1] - 2.5 * scale, start[0] - 2.5 * scale, 5 * scale, 5 * scale);
  }
  for (const { kind, end, mask, colour } of taps) {
    const [y, x] = end, arm = 4 * scale;
    if (kind === "moved") dot(pen, end, 5 * scale * Math.sqrt(clamp(Math.abs(mask) || 0, 0.03, 4)), colour, true);
    if (kind === "undefined") Object.assign(pen, { fillStyle: data.outsideColour, font: "bold 15px sans-serif" }).fillText("?", x - 4, y + 5);
    if (kind === "outside") for (const lean of [arm, -arm]) stroke(pen, data.outsideColour, 2, [y - arm, x - lean], [y + arm, x + lean]);
    drawn.push({ kind, canvas: end });
  }
  const [y, x] = camera.toCanvas(marks.centre);
  if (!taps.length) dot(pen, [y, x], 4, "#39ff6a", true);
  if (marks.label && !close) {
    Object.assign(pen, { font: "600 12px system-ui, sans-serif", strokeStyle: "#000", lineWidth: 3, fillStyle: marks.colour });
    const top = drawn.reduce((least, mark) => Math.min(least, mark.canvas[0]), y);
    for (const paint of ["strokeText", "fillText"]) pen[paint](marks.label, x - 4, Math.max(top - 10, 12));
  }
  return drawn;
}
