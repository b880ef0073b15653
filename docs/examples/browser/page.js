import { openDetector } from "./detector.js";

const [model, photo, status, canvas, list] = ["#model", "#photo", "#status", "canvas", "ol"].map((selector) =>
  document.querySelector(selector),
);
const context = canvas.getContext("2d", { willReadFrequently: true });
let detector, openFile;

async function update() {
  list.replaceChildren();
  canvas.width = canvas.height = 0;
  if (!model.files[0] || !photo.files[0]) return "Pick a model and a photo.";
  if (openFile !== model.files[0]) {
    const opened = await openDetector(new Uint8Array(await model.files[0].arrayBuffer()));
    await detector?.close();
    [detector, openFile] = [opened, model.files[0]];
  }
  const bitmap = await createImageBitmap(photo.files[0]);
  [canvas.width, canvas.height] = [bitmap.width, bitmap.height];
  context.drawImage(bitmap, 0, 0);
  const detections = await detector.detect(context.getImageData(0, 0, canvas.width, canvas.height));
  detections.forEach(show);
  return `Found ${detections.length}.`;
}

function show({ box, score, number, name }) {
  const caption = `${name} ${score.toFixed(2)}`;
  const item = list.appendChild(document.createElement("li"));
  item.textContent = caption; // never innerHTML: class names come from the file
  item.title = Array.from(box, (value) => value.toFixed(1)).join(", ");

  const unit = canvas.width / canvas.clientWidth; // one screen pixel
  const [a, b, c, d, angle] = box;
  const [x, y, width, height] = angle === undefined ? [(a + c) / 2, (b + d) / 2, c - a, d - b] : box;
  context.save();
  context.translate(x, y);
  context.rotate(angle ?? 0);
  context.strokeStyle = context.fillStyle = `hsl(${number * 137.5} 70% 35%)`;
  context.lineWidth = 2 * unit;
  context.strokeRect(-width / 2, -height / 2, width, height);
  context.font = `${13 * unit}px system-ui, sans-serif`;
  context.fillRect(-width / 2, -height / 2, context.measureText(caption).width + 6 * unit, 18 * unit);
  context.fillStyle = "white";
  context.fillText(caption, -width / 2 + 3 * unit, -height / 2 + 13 * unit);
  context.restore();
}

model.onchange = photo.onchange = async () => {
  status.textContent = "Working…";
  model.disabled = photo.disabled = true;
  status.textContent = await update().catch((error) => `Error: ${error.message ?? error}`);
  model.disabled = photo.disabled = false;
};
