// Prints one line for each detection in the photos: the photo, the class name, the score and the box, with tabs
// between them. docs/consumers.md shows how to install and run it.
import { readFile } from "node:fs/promises";
import sharp from "sharp";

process.env.ORT_DISABLE_TELEMETRY ??= "1"; // ONNX Runtime reports usage unless told not to before it loads
const ort = await import("onnxruntime-node");

// Like `nms-onnx detect`, this turns the photo upright, ignores its colour profile and makes transparent parts white.
async function readPhoto(path) {
  const photo = sharp(path, { autoOrient: true, ignoreIcc: true }).flatten({ background: "white" });
  const { data, info } = await photo.toColourspace("srgb").raw().toBuffer({ resolveWithObject: true });
  return new ort.Tensor("uint8", data, [1, info.height, info.width, 3]);
}

async function detect(session, path) {
  const { num_dets, det_boxes, det_scores, det_classes } = await session.run({ image: await readPhoto(path) });
  const length = det_boxes.dims[2];
  return Array.from({ length: num_dets.data[0] }, (_, i) => ({
    box: det_boxes.data.subarray(i * length, (i + 1) * length), // x1, y1, x2, y2, or rotated: cx, cy, w, h, radians
    score: det_scores.data[i],
    number: det_classes.data[i],
  }));
}

async function main([model, labels, ...photos]) {
  if (!photos.length) throw new Error("usage: node detect.js MODEL LABELS PHOTO...");
  const session = await ort.InferenceSession.create(model, { logSeverityLevel: 4 });
  if (session.inputNames.join() !== "image" || !session.outputNames.includes("num_dets")) {
    throw new Error(`${model} needs append --input image, with the default layout and no further inputs.`);
  }
  // onnxruntime-node does not show a model's metadata, so the class names come from `inspect --write-names`.
  const names = (await readFile(labels, "utf8")).split(/\r?\n/);
  for (const photo of photos) {
    const detections = await detect(session, photo).catch((error) => {
      throw new Error(`${photo}: ${error.message}`);
    });
    for (const { box, score, number } of detections) {
      if (!names[number]) throw new Error(`${labels} has too few names.`);
      console.log([photo, names[number], ...[score, ...box].map((value) => value.toFixed(3))].join("\t"));
    }
  }
}

await main(process.argv.slice(2)).catch((error) => {
  console.error(`error: ${error.message}`);
  process.exitCode = 2;
});
