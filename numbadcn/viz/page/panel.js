// The words on the page: menus, figures, keys and notes. Whatever a user wrote is set as text.
const element = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const figure = (value) => String(Number(value.toPrecision(3)));
const capital = (word) => word[0].toUpperCase() + word.slice(1);
const problemsAt = (step) => data.steps[step].layers.map(({ problem }) => problem);

function offer(id, choices, value) {
  element(id).replaceChildren(...choices.map(([text, choice, label]) => Object.assign(new Option(text, choice), { label: label ?? text })));
  element(id).value = value;
  element(id).parentElement.hidden = choices.length < 2;
}

function showControls(view) {
  const layer = data.layers[view.layer], problems = problemsAt(view.step);
  const numbered = (count) => range(count).map((index) => [String(index), index]);
  const levels = (layer.sizes ?? []).map((size, index) => [`${index}: ${size.join(" × ")}`, index]);
  offer("layer", data.layers.map(({ name }, index) => [name, index, problems[index] && `⚠ ${name}`]), view.layer);
  offer("group", layer.groups > 1 ? [["all", -1], ...numbered(layer.groups)] : [], view.group);
  offer("level", levels.length > 1 ? [["all", -1], ...levels] : [], view.level);
  offer("item", numbered(layer.items), view.item);
  [element("query-word").textContent, element("group-word").textContent] = layer.words.map(capital);
  Object.assign(element("query"), { max: layer.outputSize[1] - 1, step: layer.every }).parentElement.hidden = layer.isMap;
  element("map").parentElement.hidden = !layer.isMap;
  element("trace").parentElement.hidden = !layer.isMap || (data.layers.length < 2 && !data.fields.length);
  element("step-label").textContent = data.steps[view.step].label;
  element("step-label").classList.toggle("bad", problems.some(Boolean));
}

function markBadSteps() {
  const last = data.steps.length - 1, bad = range(last + 1).filter((step) => problemsAt(step).some(Boolean));
  const mark = (step) => make("i", { title: `Step ${data.steps[step].label} has a problem`, style: `left: ${(100 * step) / last}%` });
  element("bad-steps").replaceChildren(...bad.map(mark));
}

/** This layer's problem, or else the first; how many more there are; and how the data was thinned. */
function showNotes(view) {
  const problems = problemsAt(view.step), count = problems.filter(Boolean).length;
  const shown = problems[view.layer] ? view.layer : problems.findIndex(Boolean);
  const others = count > 1 ? ` (${count} layers have a problem, and a ⚠ in the menu)` : "";
  element("notes").textContent = [...(count ? [`${data.layers[shown].name}: ${problems[shown]}${others}`] : []), ...data.notes].join("\n");
}

/** [words, colour] for each colour of the taps, when they show several groups. */
function colourKey(view) {
  const { groups, words } = data.layers[view.layer], count = view.group < 0 && groups > 1 && !view.trace ? groups : 0;
  return range(Math.min(count, data.colours.length)).map((index) => {
    const own = range(count).filter((group) => group % data.colours.length === index);
    return [`${words[1]} ${own.slice(0, 3).join(", ")}${own.length > 3 ? ", …" : ""}`, colourOf(index)];
  });
}

const scaleWords = (view) => reading(view, view.layer).ranges[view.map].map(figure).join(" to ") + (view.map === "mask" ? "" : " px");

function showKeys(view, hasMap) {
  element("scale").hidden = !hasMap;
  if (hasMap) paintKey(element("key"), view.map);
  element("key-text").textContent = hasMap ? scaleWords(view) : "";
  element("colours").replaceChildren(...colourKey(view).map(([words, color]) => make("span", { textContent: `● ${words}`, style: `color: ${color}` })));
  const kind = view.trace ? "trace" : data.layers[view.layer].isMap ? "map" : "queries";
  for (const legend of document.querySelectorAll("[data-for]")) legend.hidden = legend.dataset.for !== kind;
}

const headingOf = (layer, pixel) => (layer.isMap ? `${layer.name} at (${pixel.join(", ")})` : `${layer.name}, ${layer.words[0]} ${pixel[1]}`);

function describe(view, marks) {
  const read = reading(view, view.layer), { layer } = read, mean = (name) => measure(read, name, read.at(marks.pixel));
  const masks = marks.own.map(({ mask }) => mask), word = layer.isMap ? "mask" : "weight", remarks = [];
  const rows = [["Mean offset", `${figure(mean("size"))} px`]];
  if (read.mask) rows.push([`Mean ${word}`, figure(mean("mask"))], [`${capital(word)}s`, [Math.min, Math.max].map((pick) => figure(pick(...masks))).join(" to ")]);
  if (layer.taps?.length > 1) rows.push(["Effective dilation", `${figure(mean("dilation"))} px`]);
  rows.push(["Taps outside", `${marks.own.filter((tap) => isOutside(layer, tap)).length} of ${masks.length}`]);
  rows.push(["Input map", (layer.sizes?.[view.level] ?? layer.inputSize).join(" × ")]);
  if (marks.read.length) rows.push(["Pixels read", `${marks.read.length}; blue ones are subtracted`]);
  if (view.trace) {
    const outside = marks.traced.filter(({ inside }) => !inside).length;
    rows.push(["Traced", `${marks.traced.length} points in ${marks.reached}${outside ? `, ${outside} outside` : ""}`]);
    if (marks.isShort) remarks.push(`The trace stops at ${marks.reached}: one layer more would pass ${MOST_TRACED.toLocaleString("en")} points.`);
    if (data.layers.slice(0, view.layer + 1).some(({ every }) => every > 1)) remarks.push("It is approximate, as the offsets are thinned.");
    if (layer.leftOut.length) remarks.push(`It leaves out ${layer.leftOut.join("; ")}.`);
  }
  if (marks.field) rows.push(["Receptive field", `${marks.field.extent}, in blue`]);
  element("heading").textContent = headingOf(layer, marks.pixel);
  element("figures").replaceChildren(...rows.flatMap((row) => row.map((textContent, index) => make(index ? "dd" : "dt", { textContent }))));
  element("remarks").textContent = remarks.join(" ");
  if (document.activeElement !== element("query")) element("query").value = marks.pixel[1];
}

/** The lines under a saved picture, each a list of [words, colour] that fits `width`. */
function captionOf(view, marks, hasMap, width) {
  const legend = document.querySelector("[data-for]:not([hidden])").textContent.trim().split(/\s{2,}|\u2002/);
  const heading = [element("heading").textContent, ...(data.steps.length > 1 ? [`step ${data.steps[view.step].label}`] : [])];
  const white = (phrases) => phrases.map((words) => [words, "#fff"]), pen = Object.assign(make("canvas").getContext("2d"), { font: "600 12px sans-serif" });
  const lines = [];
  for (const phrases of [white(heading), [...white(legend), ...colourKey(view)], white(marks.isShort ? [`stops at ${marks.reached}`] : [])])
    phrases.forEach(([words, colour], index) => {
      const last = lines.at(-1)?.at(-1), left = index ? last.left + last.width + 14 : Infinity, own = pen.measureText(words).width;
      if (left + own > width - 12) lines.push([{ words, colour, left: 12, width: own }]);
      else lines.at(-1).push({ words, colour, left, width: own });
    });
  return hasMap ? [...lines, [{ words: `${element("map").selectedOptions[0].text}: ${scaleWords(view)}`, colour: "#fff", left: 20 + element("key").width }]] : lines;
}
