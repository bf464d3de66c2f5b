// A brush draws five kinds of shape: on a canvas, or as SVG. Points are [y, x], and a colour may be null.

function canvasBrush(pen) {
  function finish(fill, colour, width) {
    if (colour) Object.assign(pen, { strokeStyle: colour, lineWidth: width, lineCap: "round" }).stroke();
    if (fill) Object.assign(pen, { fillStyle: fill }).fill();
    pen.beginPath();
  }
  return {
    line(start, end, colour, width, isDashed) {
      pen.setLineDash(isDashed ? [3, 5] : []);
      for (const [y, x] of [start, end]) pen.lineTo(x, y);
      finish(null, colour, width);
      pen.setLineDash([]);
    },
    dot: ([y, x], radius, ...look) => (pen.arc(x, y, radius, 0, 2 * Math.PI), finish(...look)),
    box: ([top, left], [bottom, right], ...look) => (pen.rect(left, top, right - left, bottom - top), finish(...look)),
    text([y, x], words, colour) {
      Object.assign(pen, { font: "600 12px sans-serif", strokeStyle: "#000", lineWidth: 3, lineJoin: "round", fillStyle: colour });
      for (const paint of ["strokeText", "fillText"]) pen[paint](words, x, y);
    },
    picture([top, left], [bottom, right], picture, opacity) {
      Object.assign(pen, { globalAlpha: opacity, imageSmoothingEnabled: right - left < 2.5 * picture.width });
      pen.drawImage(picture, left, top, right - left, bottom - top);
      pen.globalAlpha = 1;
    },
  };
}

function svgElement(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, typeof value === "number" ? value.toFixed(2) : value);
  return made;
}

function svgBrush(svg) {
  const add = (tag, attributes) => svg.appendChild(svgElement(tag, attributes));
  const look = (fill, colour, width = 0) => ({ fill: fill ?? "none", stroke: colour ?? "none", "stroke-width": width, "paint-order": "stroke" });
  const area = ([y, x], [bottom, right]) => ({ x, y, width: Math.max(right - x, 0), height: Math.max(bottom - y, 0) });
  return {
    line: ([y1, x1], [y2, x2], colour, width, isDashed) =>
      add("line", { x1, y1, x2, y2, ...look(null, colour, width), "stroke-linecap": "round", "stroke-dasharray": isDashed ? "3 5" : "none" }),
    dot: ([cy, cx], r, ...rest) => add("circle", { cx, cy, r, ...look(...rest) }),
    box: (low, high, ...rest) => add("rect", { ...area(low, high), ...look(...rest) }),
    text: ([y, x], words, colour) =>
      add("text", { x, y, ...look(colour, "#000", 3), style: "font: 600 12px sans-serif" }).append(words),
    picture(low, high, picture, opacity) {
      const style = high[1] - low[1] < 2.5 * picture.width ? "" : "image-rendering: pixelated";
      const image = add("image", { ...area(low, high), opacity, style, preserveAspectRatio: "none" });
      image.setAttributeNS("http://www.w3.org/1999/xlink", "xlink:href", picture.src ?? picture.toDataURL());
    },
  };
}

/** Size a canvas, which clears it, and give its pen. */
function penFor(canvas, size, ratio) {
  [canvas.height, canvas.width] = size.map((side) => Math.max(Math.round(side * ratio), 1));
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  return pen;
}

/** Offer a file of what `paint(brush)` draws. */
function download(kind, size, paint) {
  const [height, width] = size, canvas = document.createElement("canvas");
  const svg = svgElement("svg", { width, height, viewBox: `0 0 ${width} ${height}` });
  const offer = (blob) => {
    const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: `numbadcn.${kind}` });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  };
  paint(kind === "svg" ? svgBrush(svg) : canvasBrush(penFor(canvas, size, 3)));
  if (kind === "svg") offer(new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" }));
  else canvas.toBlob(offer);
}
