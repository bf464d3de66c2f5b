// The geometry, as in _grid.py and _tracing.py. Points are [y, x]; a pixel's centre is at its index.
// A layer of queries is held as a map of one row, so its outputs are [0, query].
// `rules` comes before this script, and is written from numbadcn/sampling: `neighbours(position, move, size, parameter)` for
// y and for x, under each rule. Rule 0 is the default.
const data = JSON.parse(document.getElementById("data").textContent);
const MOST_TRACED = 40000;
let imageSize = data.imageSizes[0]; // of the picture that is shown

function fromHalf(bits) {
  const exponent = (bits >> 10) & 31, fraction = bits & 1023, sign = bits & 0x8000 ? -1 : 1;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
}

function decode({ text, width }) {
  const raw = atob(text), bytes = new Uint8Array(raw.length);
  for (let at = 0; at < raw.length; at++) bytes[at] = raw.charCodeAt(at);
  if (width === 2) return Float32Array.from(new Uint16Array(bytes.buffer), fromHalf);
  return new (width === 4 ? Float32Array : Float64Array)(bytes.buffer);
}

/** `make()`, unless one of the last `most` calls had this key. */
function remembering(most) {
  const known = new Map();
  return (parts, make) => {
    const key = JSON.stringify(parts), value = known.has(key) ? known.get(key) : make();
    known.delete(key);
    if (known.set(key, value).size > most) known.delete(known.keys().next().value);
    return value;
  };
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const range = (count) => Array.from({ length: count }, (_, index) => index);
const rescale = (point, size, newSize) => point.map((at, axis) => ((at + 0.5) * newSize[axis]) / size[axis] - 0.5);
const nearestPixel = (point, size) => point.map((at, axis) => clamp(Math.floor(at + 0.5), 0, size[axis] - 1));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const around = (layer, { moved, size, parameter }) => moved.map((at, axis) => rules[layer.rule][axis](0, at, size[axis], parameter?.[axis]));
const isOutside = (layer, tap) =>
  tap.runs
    ? tap.runs.some(({ total }) => !total) && tap.runs.every(({ share }) => !Number.isNaN(share))
    : around(layer, tap).some((axis) => !axis.touches && !axis.is_nan);
const sizesRead = (axis) => axis.weights.map((weight, at) => (axis.inside[at] ? Math.abs(weight) : 0));
const coverage = (axes) => axes.reduce((share, axis) => (share * sum(sizesRead(axis))) / (sum(axis.weights.map(Math.abs)) || 1), 1);
const strongest = (axis, sizes = sizesRead(axis)) => axis.indices[sizes.lastIndexOf(Math.max(...sizes))];

/** A point, carried along with its nearest pixel to the one that the border reads for it. */
const folded = (point, axes) =>
  axes.map((axis, number) => {
    const up = axis.indices.length % 2 === 0 && axis.fraction >= 0.5, at = ((axis.indices.length - 1) >> 1) + up;
    return axis.inside[at] ? axis.indices[at] + axis.fraction - up : point[number];
  });

/** The samples that a tap takes: its own, or the grid of a bin. */
function samplesOf(tap) {
  if (!tap.runs) return [tap];
  const [rows, columns] = tap.runs.map(({ first, step, total }) => range(total).map((number) => first + number * step));
  return rows.flatMap((y) => columns.map((x) => ({ ...tap, moved: [y, x], mask: tap.runs[0].share * tap.runs[1].share })));
}

/** The pixels that some taps read of each level, each once, with the sum of its weights times their masks. */
function footprint(layer, taps) {
  const found = new Map();
  for (const { moved, mask, size, start, parameter } of taps.flatMap(samplesOf)) {
    const [rows, columns] = around(layer, { moved, size, parameter }).map((axis) =>
      axis.indices.map((index, at) => [index, axis.inside[at] ? axis.weights[at] : 0]).filter(([, weight]) => weight),
    );
    for (const [y, down] of rows)
      for (const [x, across] of columns) {
        const key = start + y * size[1] + x;
        found.set(key, { pixel: [y, x], size, weight: (found.get(key)?.weight ?? 0) + down * across * (mask || 0) });
      }
  }
  return [...found.values()];
}

const keptSize = (layer) => layer.outputSize.map((side) => Math.ceil(side / layer.every));
const middleTap = (layer) => [0, 1].map((axis) => sum(layer.taps.map((tap) => tap[axis])) / layer.taps.length);
const toImage = (size, point) => rescale(point, size, imageSize);
const fromShares = (point) => point.map((at, axis) => at * imageSize[axis] - 0.5);

/** The nearest output whose offsets the page holds. */
const keptPixel = (layer, point) =>
  nearestPixel(point.map((at) => at / layer.every), keptSize(layer)).map((at) => at * layer.every);

/** What `view` chooses of one layer. A `group` or `level` of -1, or one that the layer lacks, means all. */
function reading(view, index) {
  const layer = data.layers[index], values = data.steps[view.step].layers[index];
  values.decoded ??= Object.fromEntries(Object.entries(values.arrays).map(([name, packed]) => [name, decode(packed)]));
  const [height, width] = keptSize(layer), plane = height * width, item = Math.min(view.item, layer.items - 1);
  const own = (array) => array?.subarray((item * array.length) / layer.items, ((item + 1) * array.length) / layer.items);
  const arrays = Object.fromEntries(Object.entries(values.decoded).map(([name, array]) => [name, name === "runs" ? array : own(array)]));
  const groups = view.group >= 0 && view.group < layer.groups ? [view.group] : range(layer.groups);
  const count = (layer.taps ?? layer.levels).length;
  const numbers = range(count).filter((tap) => layer.isMap || view.level < 0 || layer.levels[tap] === view.level);
  const at = (pixel) => keptPixel(layer, pixel).reduce((index, each) => index * width + each / layer.every, 0);
  const pair = (array, channel, at) => [array[2 * channel * plane + at], array[(2 * channel + 1) * plane + at]];
  return { ...values, ...arrays, layer, item, groups, count, numbers, plane, at, pair };
}

/** The item of each box, or -1; or null if the layer has no boxes of RoI pooling. */
const ownersOf = (view) => data.steps[view.step].layers[view.layer].owners ?? null;
const isOfAnotherItem = (view, pixel) => ownersOf(view) !== null && ownersOf(view)[pixel[1]] !== view.item;

/** Where in the image an output lies: at the centre of its plain window, or of its reference points. */
function centreOf(read, pixel) {
  const { layer } = read;
  if (layer.isMap) return toImage(layer.inputSize, middleTap(layer).map((at, axis) => at + pixel[axis] * layer.stride[axis]));
  const points = range(read.references.length / read.plane / 2).map((each) => read.pair(read.references, each, read.at(pixel)));
  return fromShares([0, 1].map((axis) => sum(points.map((point) => point[axis])) / points.length));
}

const queryCentres = remembering(8);

/** Those that lie somewhere in this item. */
const queriesOf = (view, read) =>
  queryCentres([view.step, view.layer, read.item, imageSize], () =>
    range(read.plane)
      .map((at) => ({ pixel: [0, at * read.layer.every], place: centreOf(read, [0, at * read.layer.every]) }))
      .filter(({ place }) => place.every(Number.isFinite)),
  );

/** The output at a `spot`: a `place` in the image, and perhaps a `query` of so many `queries`. */
function outputAt(view, read, spot) {
  const { layer } = read;
  if (layer.isMap) {
    const middle = middleTap(layer), point = rescale(spot.place, imageSize, layer.inputSize);
    return keptPixel(layer, point.map((at, axis) => (at - middle[axis]) / layer.stride[axis]));
  }
  if (spot.queries === layer.outputSize[1]) return keptPixel(layer, [0, spot.query]);
  const distance = ({ place }) => Math.hypot(place[0] - spot.place[0], place[1] - spot.place[1]);
  return queriesOf(view, read).reduce((best, each) => (best && distance(best) <= distance(each) ? best : each), null)?.pixel ?? [0, 0];
}

/** One output's taps, each in the pixels of a map of its `size`. */
function tapsOf(read, pixel) {
  const { layer } = read, at = read.at(pixel);
  const starts = (layer.sizes ?? []).map((_, level) => sum(layer.sizes.slice(0, level).map(([height, width]) => height * width)));
  const run = (line) => Object.fromEntries(["first", "step", "total", "share"].map((name, field) => [name, read.runs[(4 * line + field) * read.plane + at]]));
  return read.groups.flatMap((group) =>
    read.numbers.map((number) => {
      const channel = group * read.count + number, size = layer.isMap ? layer.inputSize : layer.sizes[layer.levels[number]];
      const plain = layer.isMap
        ? layer.taps[number].map((start, axis) => start + pixel[axis] * layer.stride[axis])
        : read.pair(read.references, layer.referenceOf[number], at).map((share, axis) => share * size[axis] - layer.shift);
      const move = read.pair(read.offset, channel, at), mask = read.mask ? read.mask[channel * read.plane + at] : 1;
      const start = layer.isMap ? 0 : starts[layer.levels[number]], runs = read.runs && [run(2 * channel), run(2 * channel + 1)];
      const parameter = read.parameter && read.pair(read.parameter, channel, at);
      return { group, size, start, runs, parameter, plain, moved: [plain[0] + move[0], plain[1] + move[1]], mask, strength: read.strengths?.[group][number] ?? 1 };
    }),
  );
}

/** The output of an earlier layer that a link leads to from a pixel of the whole input, if any. */
function behind({ source, tables }, read, pixel) {
  const size = data.layers[source].outputSize;
  if (!tables) return nearestPixel(rescale(pixel, read.layer.wholeSize, size), size);
  const found = tables.map((number) => {
    const table = data.tables[number], at = [read.item, ...pixel].reduce((index, each, axis) => index * table.shape[axis] + (each % table.shape[axis]), 0);
    return (table.values ??= decode(table))[at];
  });
  return found.every((at) => at >= 0) ? found : null;
}

/** The outputs that a trace has reached. A query comes once, however often it is read. */
function gathered(layer, units) {
  if (layer.isMap) return units;
  const weights = new Map();
  for (const { pixel, weight } of units) weights.set(pixel[1], (weights.get(pixel[1]) ?? 0) + weight);
  return [...weights].map(([query, weight]) => ({ pixel: [0, query], weight }));
}

/** The points of `viz.trace` for the layers from `first` on; or null if there would be over MOST_TRACED. */
function traceTo(view, pixel, first) {
  const units = { [view.layer]: [{ pixel, weight: 1 }] }, points = [];
  for (let index = view.layer; index >= first; index--) {
    if (!units[index]) continue;
    const read = reading(index < view.layer ? { ...view, level: -1 } : view, index), { layer } = read;
    const links = layer.links.filter(({ source }) => source >= first), own = gathered(layer, units[index]), frame = read.frames[read.item];
    if (points.length + own.length * read.groups.length * read.count > MOST_TRACED && index < view.layer) return null;
    for (const { source } of links) units[source] ??= [];
    for (const unit of own)
      for (const { moved, mask, strength, size, start, parameter } of tapsOf(read, unit.pixel).flatMap(samplesOf)) {
        const axes = around(layer, { moved, size, parameter }), share = coverage(axes) || 0, weight = unit.weight * (Math.abs(mask) || 0) * strength * share;
        if (!links.length) points.push({ place: toImage(size, folded(moved, axes)), inside: share > 0, weight, frame });
        const [y, x] = axes.map((axis) => strongest(axis));
        for (const link of share > 0 ? links : []) {
          const next = behind(link, read, layer.isMap ? [y, x] : [0, start + y * size[1] + x]);
          if (next) units[link.source].push({ pixel: next, weight });
        }
      }
  }
  return points;
}

/** Follow an output back as far as MOST_TRACED points allow, and no further than the layer `view.first`. */
function deepestTrace(view, pixel) {
  const onPath = new Set([view.layer]);
  for (let index = view.layer; index >= 0; index--)
    if (onPath.has(index)) for (const { source } of data.layers[index].links) onPath.add(source);
  let found;
  for (const first of [...onPath].sort((a, b) => b - a)) {
    const points = first >= view.first && traceTo(view, pixel, first);
    if (!points) return { ...found, isShort: true };
    if (points.length || !found) found = { first, points };
  }
  return found;
}

/** The layer over whose picture traces are drawn, which is the earliest that one from the middle reaches. */
function firstTraced(view) {
  const read = reading(view, view.layer), middle = outputAt(view, read, { place: fromShares([0.5, 0.5]) });
  return deepestTrace({ ...view, first: 0 }, middle).first;
}

/** An output's trace: the points on the picture that is shown, and how many lie `elsewhere`. */
function traceFrom(view, pixel) {
  const trace = deepestTrace(view, pixel), points = trace.points.filter(({ frame }) => frame === view.frame);
  return { ...trace, points, elsewhere: trace.points.length - points.length };
}

/** What a map shows of the output at `at`: a mean over the chosen taps that leaves out NaN. It runs for every pixel. */
function measure(read, name, at) {
  const { layer, offset, mask, plane, count } = read;
  let total = 0, terms = 0;
  const add = (value) => Number.isNaN(value) || ((total += value), terms++);
  const move = (channel, axis) => offset[(2 * channel + axis) * plane + at];
  const apart = (channel, tap, step, axis) => layer.taps[tap + step][axis] - layer.taps[tap][axis] + move(channel + step, axis) - move(channel, axis);
  const gap = (channel, tap, step) => add(Math.sqrt(apart(channel, tap, step, 0) ** 2 + apart(channel, tap, step, 1) ** 2));
  for (const group of read.groups)
    for (const tap of read.numbers) {
      const channel = group * count + tap;
      if (name === "size") add(Math.sqrt(move(channel, 0) ** 2 + move(channel, 1) ** 2));
      else if (name === "mask") add(mask ? mask[channel * plane + at] : 1);
      else if (name !== "dilation") add(move(channel, name === "dy" ? 0 : 1));
      else {
        if ((tap + 1) % layer.kernel[1]) gap(channel, tap, 1);
        if (tap + layer.kernel[1] < count) gap(channel, tap, layer.kernel[1]);
      }
    }
  return total / terms;
}
