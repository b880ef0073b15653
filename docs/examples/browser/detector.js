// A canvas's pixels go in and final boxes come out: resizing, decoding and NMS are all inside the model.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

export async function openDetector(bytes) {
  const session = await ort.InferenceSession.create(bytes);
  const record = readRecord(bytes);
  if (record?.settings.frame_format !== "rgba" || record.settings.layout !== "tensors") {
    await session.release();
    throw new Error("This page needs a model written with --input image --frame-format rgba and the default layout.");
  }

  async function detect({ data, width, height }) {
    const image = new ort.Tensor("uint8", data, [1, height, width, 4]);
    const { num_dets, det_boxes, det_scores, det_classes, det_keypoints, det_masks } = await session.run({ image });
    return Array.from({ length: num_dets.data[0] }, (_, i) => ({
      box: row(det_boxes, i), // x1, y1, x2, y2, or for a rotated box cx, cy, w, h, radians
      keypoints: det_keypoints && chunks(row(det_keypoints, i), det_keypoints.dims[3]), // x, y and perhaps visibility
      mask: det_masks && row(det_masks, i), // S x S probabilities of 0 to 255, covering the box
      score: det_scores.data[i],
      number: det_classes.data[i],
      name: record.names?.[det_classes.data[i]] ?? `class ${det_classes.data[i]}`,
    }));
  }
  return { detect, close: () => session.release() };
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
  for (const entry of fields(bytes, 14)) {
    const [key, value] = [1, 2].map((number) => new TextDecoder().decode(fields(entry, number)[0]));
    if (key === "nms_onnx") return JSON.parse(value);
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
