// The geometry, as in _grid.py and _tracing.py. Points are [y, x]; a pixel's centre is at its index.
// `rules` comes before this script, and is written from numbadcn/sampling: `neighbours(position, move, size)` for
// y and for x, under each rule. Rule 0 is the default.
const data = JSON.parse(document.getElementById("data").textContent);
const MOST_TRACED = 40000;

function fromHalf(bits) {
  const exponent = (bits >> 10) & 31, fraction = bits & 1023, sign = bits & 0x8000 ? -1 : 1;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
}

function decode(text) {
  const raw = atob(text), bytes = new Uint8Array(raw.length);
  for (let at = 0; at < raw.length; at++) bytes[at] = raw.charCodeAt(at);
  return data.half ? Float32Array.from(new Uint16Array(bytes.buffer), fromHalf) : new Float32Array(bytes.buffer);
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const range = (count) => Array.from({ length: count }, (_, index) => index);
const rescale = (point, size, newSize) => point.map((at, axis) => ((at + 0.5) * newSize[axis]) / size[axis] - 0.5);
const nearestPixel = (point, size) => point.map((at, axis) => clamp(Math.floor(at + 0.5), 0, size[axis] - 1));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const around = (layer, point) => point.map((at, axis) => rules[layer.rule][axis](0, at, layer.inputSize[axis]));
const isOutside = (layer, point) => around(layer, point).some((axis) => !axis.touches && !axis.is_nan);
const sizesRead = (axis) => axis.weights.map((weight, at) => (axis.inside[at] ? Math.abs(weight) : 0));
const coverage = (layer, point) =>
  around(layer, point).reduce((share, axis) => (share * sum(sizesRead(axis))) / (sum(axis.weights.map(Math.abs)) || 1), 1);
const strongest = (layer, point) =>
  around(layer, point).map((axis) => axis.indices[sizesRead(axis).lastIndexOf(Math.max(...sizesRead(axis)))]);

/** A point, carried along with its nearest pixel to the one that the border reads for it. */
const folded = (layer, point) =>
  around(layer, point).map((axis, number) => {
    const up = axis.indices.length % 2 === 0 && axis.fraction >= 0.5, at = ((axis.indices.length - 1) >> 1) + up;
    return axis.inside[at] ? axis.indices[at] + axis.fraction - up : point[number];
  });

/** The input pixels that some taps read, each once, with the sum of its weights times their masks. */
function footprint(layer, taps) {
  const found = new Map();
  for (const { moved, mask } of taps) {
    const [rows, columns] = around(layer, moved).map((axis) =>
      axis.indices.map((index, at) => [index, axis.inside[at] ? axis.weights[at] : 0]).filter(([, weight]) => weight),
    );
    for (const [y, down] of rows)
      for (const [x, across] of columns) {
        const key = y * layer.inputSize[1] + x;
        found.set(key, { pixel: [y, x], weight: (found.get(key)?.weight ?? 0) + down * across * (mask || 0) });
      }
  }
  return [...found.values()];
}

function mean(values) {
  const known = values.filter((value) => !Number.isNaN(value));
  return sum(known) / known.length;
}

const keptSize = (layer) => layer.outputSize.map((side) => Math.ceil(side / layer.every));
const middleTap = (layer) => [0, 1].map((axis) => mean(layer.taps.map((tap) => tap[axis])));

/** The nearest output whose offsets the page holds. */
const keptPixel = (layer, point) =>
  nearestPixel(point.map((at) => at / layer.every), keptSize(layer)).map((at) => at * layer.every);

const toImage = (layer, point) => rescale(point, layer.inputSize, data.imageSize);

/** Where in the image an output lies: at the centre of its plain window. */
const centreOf = (layer, pixel) => toImage(layer, middleTap(layer).map((at, axis) => at + pixel[axis] * layer.stride[axis]));

function outputAt(layer, place) {
  const middle = middleTap(layer), point = rescale(place, data.imageSize, layer.inputSize);
  return keptPixel(layer, point.map((at, axis) => (at - middle[axis]) / layer.stride[axis]));
}

/** One output's taps, in the layer's input pixels. A `group` of -1, or one that the layer lacks, means all. */
function tapsOf(view, index, pixel) {
  const layer = data.layers[index], values = data.steps[view.step].layers[index];
  values.decoded ??= [decode(values.offset), values.mask && decode(values.mask)];
  const [offset, mask] = values.decoded, [height, width] = keptSize(layer), plane = height * width;
  const [row, column] = keptPixel(layer, pixel).map((at) => at / layer.every), at = row * width + column;
  const item = Math.min(view.item, layer.items - 1);
  const groups = view.group >= 0 && view.group < layer.groups ? [view.group] : range(layer.groups);
  return groups.flatMap((group) =>
    layer.taps.map((tap, number) => {
      const channel = (item * layer.groups + group) * layer.taps.length + number;
      const plain = tap.map((start, axis) => start + pixel[axis] * layer.stride[axis]);
      const move = [offset[2 * channel * plane + at], offset[(2 * channel + 1) * plane + at]];
      const moved = [plain[0] + move[0], plain[1] + move[1]], strength = values.strengths[group][number];
      return { group, number, plain, move, moved, strength, mask: mask ? mask[channel * plane + at] : 1 };
    }),
  );
}

/** Follow an output back toward the first layer, as far as MOST_TRACED points allow. */
function traceFrom(view, pixel) {
  let units = [{ pixel, weight: 1 }];
  for (let index = view.layer; ; index--) {
    const layer = data.layers[index], before = data.layers[index - 1];
    const points = units
      .flatMap((unit) =>
        tapsOf(view, index, unit.pixel).map(({ moved, mask, strength }) => {
          const share = coverage(layer, moved);
          return { moved, share, weight: unit.weight * (Math.abs(mask) || 0) * strength * share };
        }),
      )
      .filter((point) => point.share > 0);
    if (!before || points.length * tapsOf(view, index - 1, [0, 0]).length > MOST_TRACED) return { index, points };
    units = points.map(({ moved, weight }) => {
      const place = rescale(strongest(layer, moved), layer.inputSize, before.outputSize);
      return { pixel: nearestPixel(place, before.outputSize), weight };
    });
  }
}

/** What the maps show of one output's taps. */
function measure(layer, taps) {
  const width = layer.kernel[1], gaps = [];
  taps.forEach(({ number, moved }, at) => {
    const neighbours = [(number + 1) % width && taps[at + 1], number + width < layer.taps.length && taps[at + width]];
    for (const next of neighbours) if (next) gaps.push(Math.hypot(next.moved[0] - moved[0], next.moved[1] - moved[1]));
  });
  return {
    size: mean(taps.map((tap) => Math.hypot(...tap.move))),
    direction: [0, 1].map((axis) => mean(taps.map((tap) => tap.move[axis]))),
    dilation: mean(gaps),
    mask: mean(taps.map((tap) => tap.mask)),
  };
}
