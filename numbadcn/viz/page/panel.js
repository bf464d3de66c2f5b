// The words on the page: menus, figures, keys and notes. Whatever a user wrote is set as text.
const FIELD_BLUE = "rgb(26,178,255)";
const element = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const figure = (value) => String(Number(value.toPrecision(3)));
const capital = (word) => word[0].toUpperCase() + word.slice(1);
const problemsAt = (step) => data.steps[step].layers.map(({ problem }) => problem);
const canTrace = (layer) => !layer.writes && (data.layers.length > 1 || data.fields.length > 0);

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
  Object.assign(element("map"), { value: view.map }).parentElement.hidden = !layer.isMap;
  Object.assign(element("trace"), { checked: view.trace }).parentElement.hidden = !canTrace(layer);
  element("step").value = view.step;
  element("step-label").textContent = element("step-label").title = data.steps[view.step].label;
  element("step-label").classList.toggle("bad", problems.some(Boolean));
}

/** Give room once to whatever changes from step to step, so that nothing moves while the slider does. */
function reserveRoom() {
  const isEverBad = (index) => range(data.steps.length).some((step) => problemsAt(step)[index]);
  offer("layer", data.layers.map(({ name }, index) => [name, index, isEverBad(index) ? `⚠ ${name}` : name]), 0);
  element("layer").style.minWidth = `${element("layer").offsetWidth}px`;
  element("step-label").style.width = `${data.steps.reduce((most, { label }) => Math.max(most, label.length), 2) + 1}ch`;
  element("notes").classList.toggle("reserved", data.steps.length > 1 && range(data.layers.length).some(isEverBad));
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
  const where = count && data.layers[shown].items > 1 ? `; see item ${problems[shown].item}` : "";
  element("notes").textContent = [...(count ? [`${data.layers[shown].name}: ${problems[shown].words}${where}${others}`] : []), ...data.notes].join("\n");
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
}

/** [sign, words, colour] for each kind of mark in the view. */
function markKey(view, marks) {
  const layer = data.layers[view.layer], outside = ["✕", "outside", data.outsideColour], white = "#fff", own = colourKey(view).length ? white : marks.colour;
  const field = marks.field ? [["■", "receptive field", FIELD_BLUE]] : [];
  if (view.trace) return [["●", layer.words[0], data.unitColour], ["●", "weak", "rgb(255,50,40)"], ["●", "strong", "rgb(255,240,40)"], outside, ...field];
  const shaded = marks.read.length ? [["■", layer.writes ? "pixels written" : "pixels read", "rgb(255,70,50)"]] : [];
  if (marks.read.some(({ weight }) => weight < 0)) shaded.push(["■", "subtracted", "rgb(60,130,255)"]);
  const signs = layer.isMap
    ? [["□", "plain", white], ["●", `${layer.writes ? "where it writes" : "moved"}, area = mask`, own], ["○", "negative", own]]
    : [["□", layer.bins ? "plain bin" : "reference", white], ["●", layer.bins ? "moved bin" : "sample, area = weight", own], ["·", "others", white]];
  return [...signs, outside, ["?", "NaN", data.outsideColour], ["┄", "goes on", own], ...shaded, ...field];
}

const headingOf = (layer, pixel) => (layer.isMap ? `${layer.name} ${layer.writes ? "from" : "at"} (${pixel.join(", ")})` : `${layer.name}, ${layer.words[0]} ${pixel[1]}`);

function describe(view, marks) {
  const read = reading(view, view.layer), { layer } = read, mean = (name) => measure(read, name, read.at(marks.pixel));
  const masks = marks.own.map(({ mask }) => mask), word = layer.isMap ? "mask" : "weight", remarks = [];
  const rows = [["Mean offset", `${figure(mean("size"))} px`]];
  if (read.mask) rows.push([`Mean ${word}`, figure(mean("mask"))], [`${capital(word)}s`, [Math.min, Math.max].map((pick) => figure(pick(...masks))).join(" to ")]);
  if (layer.taps?.length > 1) rows.push(["Effective dilation", `${figure(mean("dilation"))} px`]);
  rows.push([layer.bins ? "Bins outside" : "Taps outside", `${marks.own.filter((tap) => isOutside(layer, tap)).length} of ${masks.length}`]);
  rows.push([layer.writes ? "Output map" : "Input map", (layer.sizes?.[view.level] ?? layer.inputSize).join(" × ")]);
  if (marks.read.length) rows.push([layer.writes ? "Pixels written" : "Pixels read", String(marks.read.length)]);
  if (data.ownInputs.includes(view.picture)) remarks.push("The picture is the layer's own input, as its pixels could not be followed to the model's.");
  if (isOfAnotherItem(view, marks.pixel)) rows.splice(0, rows.length, ["Boxes in this item", "none"]);
  else if (view.trace) {
    const outside = marks.traced.filter(({ inside }) => !inside).length;
    rows.push(["Traced", `${marks.traced.length} points in ${marks.reached}${outside ? `, ${outside} outside` : ""}`]);
    if (marks.elsewhere) remarks.push(`${marks.elsewhere} more points lie on another picture.`);
    if (isApart(view)) remarks.push(`The picture is that of ${data.layers[view.first].name}, and the ${layer.words[0]} lies on another.`);
    if (marks.isShort) remarks.push(`The trace stops at ${marks.reached}: one layer more would pass ${MOST_TRACED.toLocaleString("en")} points.`);
    if (data.layers.slice(0, view.layer + 1).some(({ every }) => every > 1)) remarks.push("It is approximate, as the offsets are thinned.");
    if (layer.leftOut.length) remarks.push(`It leaves out ${layer.leftOut.join("; ")}.`);
  }
  if (marks.field) rows.push(["Receptive field", `${marks.field.extent}, in blue`]);
  element("heading").textContent = headingOf(layer, marks.pixel);
  element("figures").replaceChildren(...rows.flatMap((row) => row.map((textContent, index) => make(index ? "dd" : "dt", { textContent }))));
  const entry = ([sign, words, color]) => {
    const span = make("span", { textContent: ` ${words}` });
    return span.prepend(make("b", { textContent: sign, style: `color: ${color}` })), span;
  };
  element("signs").replaceChildren(...markKey(view, marks).map(entry));
  element("remarks").textContent = remarks.join(" ");
  element("query").value = marks.pixel[1];
}

/** What a saved picture says of the choices behind it. */
function choicesOf(view) {
  const layer = data.layers[view.layer], one = (word, at, all) => (at < 0 ? `all ${all}` : `${word} ${at}`);
  return [
    layer.items > 1 && `item ${view.item}`,
    layer.groups > 1 && one(layer.words[1], view.group, layer.words[1] === "class" ? "classes" : `${layer.words[1]}s`),
    layer.sizes?.length > 1 && one("level", view.level, "levels"),
    data.steps.length > 1 && `step ${data.steps[view.step].label}`,
  ].filter(Boolean);
}

/** The lines under a saved picture, each a list of phrases with their colours and places, which fits `width`. */
function captionOf(view, marks, hasMap, width) {
  const pen = Object.assign(make("canvas").getContext("2d"), { font: "600 12px sans-serif" }), widthOf = (words) => pen.measureText(words).width;
  const wrapped = (text) => {
    const parts = [""];
    for (const piece of text.match(/\S{1,20}\s*/gu) ?? [])
      if (widthOf(parts.at(-1) + piece) > width - 24) parts.push(piece);
      else parts[parts.length - 1] += piece;
    return parts.filter(Boolean);
  };
  const white = (phrases) => phrases.flatMap(wrapped).map((words) => [words, "#fff"]), lines = [];
  const key = markKey(view, marks).map(([sign, words, colour]) => [`${sign} ${words}`, colour]);
  const remarks = marks.isShort || marks.elsewhere || isApart(view) || data.ownInputs.includes(view.picture) ? [element("remarks").textContent] : [];
  for (const phrases of [white([element("heading").textContent, ...choicesOf(view)]), [...key, ...colourKey(view)], white(remarks)])
    phrases.forEach(([words, colour], index) => {
      const last = lines.at(-1)?.at(-1), left = index ? last.left + last.width + 14 : Infinity, own = widthOf(words);
      if (left + own > width - 12) lines.push([{ words, colour, left: 12, width: own }]);
      else lines.at(-1).push({ words, colour, left, width: own });
    });
  return hasMap ? [...lines, [{ words: `${element("map").selectedOptions[0].text}: ${scaleWords(view)}`, colour: "#fff", left: 20 + element("key").width }]] : lines;
}
