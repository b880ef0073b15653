// A canvas's pixels go in and final boxes come out: resizing, decoding and NMS are all inside the model.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

// Opens a model's File. The message of an error is a sentence that goes on from the file's name.
export async function openDetector(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const record = readRecord(bytes);
  if (!record) {
    throw new Error(
      "is not a complete model from nms-onnx. " +
        "Run `nms-onnx append` on your ONNX detector with --input image --frame-format rgba, and pick the result.",
    );
  }
  const flags = missingFlags(record);
  if (flags) throw new Error(`does not suit this page. Run \`nms-onnx append\` on it with ${flags}.`);
  const session = await ort.InferenceSession.create(bytes).catch((error) => {
    console.error(error);
    throw new Error("does not load in onnxruntime-web. The browser's console has the reason.");
  });
  const size = record.settings.frame?.join("x");
  const sizeAdvice =
    size && `${file.name} takes only photos of ${size}. Pick one, or run \`nms-onnx append\` on it with --frame off.`;

  async function detect({ data, width, height }) {
    if (size && size !== `${width}x${height}`) throw new Error(`the photo is ${width}x${height}, but ${sizeAdvice}`);
    const image = new ort.Tensor("uint8", data, [1, height, width, 4]);
    const outputs = await session.run({ image }).catch((error) => {
      console.error(error);
      throw new Error(`${file.name} failed on this photo. Try a smaller one. The browser's console has the reason.`);
    });
    const { num_dets, det_boxes, det_scores, det_classes, det_keypoints, det_masks } = outputs;
    return Array.from({ length: num_dets.data[0] }, (_, i) => {
      const number = det_classes.data[i];
      return {
        box: row(det_boxes, i), // x1, y1, x2, y2, or for a rotated box cx, cy, w, h, radians
        keypoints: det_keypoints && chunks(row(det_keypoints, i), det_keypoints.dims[3]), // x, y and perhaps visibility
        mask: det_masks && row(det_masks, i), // S x S probabilities of 0 to 255, covering the box
        number,
        caption: `${record.names?.[number] ?? `class ${number}`} ${det_scores.data[i].toFixed(2)}`,
      };
    });
  }
  return { detect, sizeAdvice, close: () => session.release() };
}

// The flags that would make the model take one upright RGBA photo and nothing else.
function missingFlags({ settings, input }) {
  const needed = {
    "--input image --frame-format rgba": settings.frame_format !== "rgba",
    "--layout tensors": settings.layout !== "tensors",
    "--batch 1": input?.batch > 1,
    "--rotate off": settings.rotate,
    "--region off": settings.region === "free",
    "--no-padded-rows": settings.padded_rows,
    "--no-fixed-camera": settings.fixed_camera,
  };
  return Object.keys(needed).filter((flags) => needed[flags]).join(" ");
}

function row({ data, dims }, index) {
  const length = data.length / dims[1];
  return data.subarray(length * index, length * (index + 1));
}

function chunks(values, length) {
  return Array.from({ length: values.length / length }, (_, i) => values.subarray(length * i, length * (i + 1)));
}

// onnxruntime-web does not expose metadata, so read it from the file: field 14 of the protobuf holds (key, value).
function readRecord(bytes) {
  try {
    for (const entry of fields(bytes, 14)) {
      const [key, value] = [1, 2].map((number) => new TextDecoder().decode(fields(entry, number)[0]));
      if (key === "nms_onnx") return JSON.parse(value);
    }
  } catch {
    return undefined; // another kind of file, or one that was cut short
  }
}

function fields(bytes, number) {
  const found = [];
  let at = 0;
  const varint = (low = bytes[at++]) => (low > 127 ? low - 128 + 128 * varint() : low);
  while (at < bytes.length) {
    const [tag, value] = [varint(), varint()];
    if (tag % 8 !== 2) continue; // a number; anything else is `value` bytes long
    if (tag >> 3 === number) found.push(bytes.subarray(at, at + value));
    at += value;
  }
  return found;
}
