// Everything arrives in the photo's own pixels, so there is no letterbox to undo. `unit` is one screen pixel.
export function draw(context, { box, keypoints, mask, number }, caption, unit) {
  const colour = `hsl(${number * 137.5} 70% 35%)`;
  const [a, b, c, d, angle] = box;
  const [x, y, width, height] = angle === undefined ? [(a + c) / 2, (b + d) / 2, c - a, d - b] : box;
  if (mask) drawMask(context, mask, box, colour);

  context.save();
  context.translate(x, y);
  context.rotate(angle ?? 0);
  context.strokeStyle = context.fillStyle = colour;
  context.lineWidth = 2 * unit;
  context.strokeRect(-width / 2, -height / 2, width, height);
  context.font = `${13 * unit}px system-ui, sans-serif`;
  context.fillRect(-width / 2, -height / 2, context.measureText(caption).width + 6 * unit, 18 * unit);
  context.fillStyle = "white";
  context.fillText(caption, -width / 2 + 3 * unit, -height / 2 + 13 * unit);
  context.restore();

  for (const point of keypoints ?? []) drawKeypoint(context, point, colour, unit);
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
