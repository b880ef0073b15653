// Everything arrives in the photo's own pixels, so there is no letterbox to undo. `unit` is one screen pixel.
// Shapes come first, so that none is drawn over a label.
export function draw(context, detections, unit) {
  for (const detection of detections.toReversed()) drawShapes(context, detection, unit);
  drawLabels(context, detections, unit);
}

function colourOf(number) {
  return `hsl(${number * 137.5} 70% 35%)`;
}

// Either kind of box as its centre, its sides and its angle in radians.
function centred([a, b, c, d, angle]) {
  return angle === undefined ? [(a + c) / 2, (b + d) / 2, c - a, d - b, 0] : [a, b, c, d, angle];
}

function drawShapes(context, { box, keypoints, mask, number }, unit) {
  const colour = colourOf(number);
  const [x, y, width, height, angle] = centred(box);
  if (mask) drawMask(context, mask, box, colour);
  context.save();
  context.translate(x, y);
  context.rotate(angle);
  [context.strokeStyle, context.lineWidth] = [colour, 2 * unit];
  context.strokeRect(-width / 2, -height / 2, width, height);
  context.restore();
  for (const point of keypoints ?? []) drawKeypoint(context, point, colour, unit);
}

// Labels are placed from the best detection down, above their box or else just inside it. One is skipped if it
// would leave the canvas, or cover another label or the middle of a box.
function drawLabels(context, detections, unit) {
  const { width, height } = context.canvas;
  const taken = detections.map(({ box }) => [...centred(box).slice(0, 2), 0, 0]); // as left, top, width, height
  const isInside = ([x, y, w, h]) => x >= 0 && y >= 0 && x + w <= width && y + h <= height;
  const isFree = (place) => isInside(place) && !taken.some((other) => collide(place, other));
  context.font = `${13 * unit}px system-ui, sans-serif`;
  for (const { box, caption, number } of detections) {
    const [left, top] = topLeft(box);
    const [w, h] = [context.measureText(caption).width + 6 * unit, 18 * unit];
    const place = [[left, top - h, w, h], [left, top, w, h]].find(isFree);
    if (!place) continue;
    taken.push(place);
    context.fillStyle = colourOf(number);
    context.fillRect(...place);
    context.fillStyle = "white";
    context.fillText(caption, left + 3 * unit, place[1] + 13 * unit);
  }
}

// A box's top left corner, or a rotated box's highest corner.
function topLeft(box) {
  if (box.length === 4) return box;
  const [x, y, width, height, angle] = box;
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  const [along, across] = [sin < 0 ? width / 2 : -width / 2, cos < 0 ? height / 2 : -height / 2];
  return [x + along * cos - across * sin, y + along * sin + across * cos];
}

function collide([x1, y1, w1, h1], [x2, y2, w2, h2]) {
  return x1 < x2 + w2 && x2 < x1 + w1 && y1 < y2 + h2 && y2 < y1 + h1;
}

function drawMask(context, mask, [x1, y1, x2, y2], colour) {
  const side = Math.sqrt(mask.length);
  const stencil = new OffscreenCanvas(side, side).getContext("2d");
  stencil.fillStyle = colour;
  stencil.fillRect(0, 0, side, side);
  const pixels = stencil.getImageData(0, 0, side, side);
  mask.forEach((probability, i) => (pixels.data[4 * i + 3] = probability > 127 ? 128 : 0));
  stencil.putImageData(pixels, 0, 0);
  context.drawImage(stencil.canvas, x1, y1, x2 - x1, y2 - y1);
}

function drawKeypoint(context, [x, y, visibility = 1], colour, unit) {
  if (visibility < 0.5) return;
  context.beginPath();
  context.arc(x, y, 4 * unit, 0, 2 * Math.PI);
  [context.fillStyle, context.strokeStyle, context.lineWidth] = [colour, "white", unit];
  context.fill();
  context.stroke();
}
