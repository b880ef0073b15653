// Runs models for runtime_adapters.py, in the package that its argument names. Each line of JSON in gets one line out.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";

const ort = await import(process.argv[2]);
ort.env.wasm.numThreads = 1;
ort.env.logLevel = "fatal";

const ARRAYS = { float32: Float32Array, float16: Uint16Array, int32: Int32Array, int64: BigInt64Array, uint8: Uint8Array };
const OPTIONS = { intraOpNumThreads: 1 };
const sessions = [];
let feeds = {};

const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([k, v]) => [k, change(v)]));
const decode = ({ type, dims, data }) =>
  new ort.Tensor(type, new ARRAYS[type](new Uint8Array(Buffer.from(data, "base64")).buffer), dims);
const encode = ({ type, dims, data }) => (
  { type, dims, data: Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64") }
);

const commands = {
  version: () => ort.env.versions.web ?? ort.env.versions.node,
  open: async (path) => sessions.push(await ort.InferenceSession.create(readFileSync(path), OPTIONS)) - 1,
  feed: (tensors) => Object.keys((feeds = mapValues(tensors, decode))),
  run: async (number) => mapValues(await sessions[number].run(feeds), encode),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [command, argument] = JSON.parse(line);
  try {
    console.log(JSON.stringify({ result: await commands[command](argument) }));
  } catch (error) {
    console.log(JSON.stringify({ error: String(error) }));
  }
}
