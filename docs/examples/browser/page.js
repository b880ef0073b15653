import { openDetector } from "./detector.js";
import { draw } from "./drawing.js";

const [status, canvas, list] = ["#status", "canvas", "ol"].map((selector) => document.querySelector(selector));
const inputs = document.querySelectorAll("input");
const context = canvas.getContext("2d", { willReadFrequently: true });
const openers = { model: openDetector, photo: openPhoto };
const opened = {}; // the detector and the bitmap, by their input's id
const problems = {}; // why a picked file is unusable, by its input's id

async function openPhoto(file) {
  try {
    // `nms-onnx detect` ignores colour profiles too. Applying one would change the pixels, and so the detections.
    return await createImageBitmap(file, { colorSpaceConversion: "none" });
  } catch {
    throw new Error("is not a photo that this browser can read. Pick a JPEG or PNG file.");
  }
}

// Each file is opened as soon as it is picked, so that a wrong one is reported at once.
async function open(id, file) {
  await opened[id]?.close();
  delete opened[id];
  delete problems[id];
  try {
    opened[id] = await openers[id](file);
  } catch (error) {
    problems[id] = `${file.name} ${error.message}`;
  }
}

// Shows the detections if both files are usable, and returns the text of the status line.
async function update() {
  const { model, photo } = opened;
  if (problems.model || problems.photo) throw new Error(Object.values(problems).join(" "));
  if (!model) return photo ? "Pick a model." : "Pick a model and a photo.";
  if (!photo) return model.sizeAdvice ?? "Pick a photo.";
  [canvas.width, canvas.height] = [photo.width, photo.height];
  context.fillStyle = "white"; // for transparent parts, as in `nms-onnx detect`
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(photo, 0, 0);
  const detections = await model.detect(context.getImageData(0, 0, canvas.width, canvas.height));
  for (const { caption, box } of detections) {
    const item = list.appendChild(document.createElement("li"));
    item.textContent = caption; // never innerHTML: class names come from the file
    item.title = Array.from(box, (value) => value.toFixed(1)).join(", ");
  }
  draw(context, detections, canvas.width / canvas.clientWidth);
  return `Found ${detections.length}.`;
}

async function onPick({ target: input }) {
  const [file] = input.files;
  if (!file) return;
  input.value = ""; // or the browser would ignore the same file name next time, even if the file has changed
  input.previousElementSibling.textContent = file.name;
  inputs.forEach((each) => (each.disabled = true));
  status.textContent = "Working…";
  list.replaceChildren();
  canvas.width = canvas.height = 0;
  await open(input.id, file);
  status.textContent = await update().catch((error) => `Error: ${error.message}`);
  inputs.forEach((each) => (each.disabled = false));
}

for (const input of inputs) {
  input.onchange = onPick;
  input.disabled = false;
}
status.textContent = await update();
