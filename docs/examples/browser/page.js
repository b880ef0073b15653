import { openDetector } from "./detector.js";
import { draw } from "./drawing.js";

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

function show(detection) {
  const caption = `${detection.name} ${detection.score.toFixed(2)}`;
  const item = list.appendChild(document.createElement("li"));
  item.textContent = caption; // never innerHTML: class names come from the file
  item.title = Array.from(detection.box, (value) => value.toFixed(1)).join(", ");
  draw(context, detection, caption, canvas.width / canvas.clientWidth);
}

model.onchange = photo.onchange = async () => {
  status.textContent = "Working…";
  model.disabled = photo.disabled = true;
  status.textContent = await update().catch((error) => `Error: ${error.message ?? error}`);
  model.disabled = photo.disabled = false;
};
