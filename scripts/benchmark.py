"""Time appended models against the files as found, and print the tables of docs/performance.md.

    python scripts/benchmark.py ZOO [--chart docs/speed.svg] [--threads 2] [--only yolo11n] [--stress]
    python scripts/benchmark.py ZOO --goals [export dynamic static faces] --runs 32     # a few rows, each in seconds

ZOO holds models/, peers/ and coco/images/. Each row is one interleaved run of `nms_onnx.bench` on real photos.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from html import escape
from pathlib import Path

import numpy as np
import onnx
from zoo_heads import HEADS

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.ir.editor import Editor
from nms_onnx.pipeline.results import Result
from nms_onnx.verification.tapping import with_confidence

PEER = "peers/yolo11n_ultralytics_nms.onnx"
AS_FOUND = "the file as found, without NMS"
GOALS = {
    "export": ["yolo11n_fp32_640"],
    "dynamic": ["yolov8n_int8dyn_opset11"],
    "static": ["yolov8n_qdq_320", "yolo11n-face_qdq_640"],
    "faces": ["blazeface_128", "yunet_n_dynamic", "retinaface_mnet025"],
}
CHARTED = {
    "yolo11n-pose_fp32_640": "YOLO11n-pose",
    "yolo11n_fp32_640": "YOLO11n",
    "yolov8n_fp32_640": "YOLOv8n",
    "yolov8n-seg_fp32_640": "YOLOv8n-seg",
    "yolov5n_fp32_640": "YOLOv5n",
    "yolox_nano_416": "YOLOX-nano",
    "nanodet_m_320": "NanoDet-m",
    "picodet_s_320": "PicoDet-s",
    "ultraface_rfb320_decoded": "UltraFace",
}


def scores_alone(result: Result) -> onnx.ModelProto:
    """The floor: the model cut down to which boxes pass, and to its prototypes if it has any."""
    editor = Editor(result.model)
    kept = [output.name for output in editor.outputs if output.name == "mask_prototypes"]
    editor.set_outputs([*kept, result.record.taps.candidates["mask"]])
    return editor.finish()


def model_table(paths: list[Path], options: argparse.Namespace) -> dict[str, float]:
    print("| Model | As found, ms | With NMS, ms | Speed | `--no-pushdown` | Scores alone |\n|---|--:|--:|--:|--:|--:|")
    ratios: dict[str, float] = {}
    for path in paths:
        head = HEADS.get(path.stem)
        result = nms_onnx.append(path, head=head)
        plain = nms_onnx.append(path, head=head, pushdown=False, verify=False)
        models = {"found": path, "ours": result.model, "plain": plain.model, "floor": scores_alone(result)}
        for batch in (
            (1, 4) if "yolov8n" in path.stem and result.record.input and result.record.input.batch is None else (1,)
        ):
            found, ours, unpushed, floor = timed(models, options, batch)
            ratios.setdefault(path.stem, ours.ratio)
            label = path.stem if batch == 1 else f"{path.stem}, batch {batch}"
            print(
                f"| {label} | {found.median_ms:.2f} | {ours.median_ms:.2f} "
                f"| **{ours.ratio:.2f}x** | {unpushed.ratio:.2f}x | {floor.ratio:.2f}x |",
                flush=True,
            )
    return ratios


def goal_table(groups: list[str], options: argparse.Namespace) -> None:
    print("| Model | Against | Its time, ms | Ours, ms | Speed |\n|---|---|--:|--:|--:|")
    for group in groups:
        for name in GOALS[group]:
            path = options.zoo / "models" / f"{name}.onnx"
            label, other = (
                ("Ultralytics' export with NMS", options.zoo / PEER) if group == "export" else (AS_FOUND, path)
            )
            model = nms_onnx.append(path, head=HEADS.get(name), trim_padding=False, verify=False).model  # same pixels
            theirs, ours = timed({"other": other, "ours": model}, options)
            print(
                f"| {name} | {label} | {theirs.median_ms:.2f} | {ours.median_ms:.2f} | **{ours.ratio:.2f}x** |",
                flush=True,
            )


def timed(models: dict, options: argparse.Namespace, batch: int = 1) -> list:
    images = options.zoo / "coco/images"
    return nms_onnx.bench(models, images, threads=options.threads, batch=batch, runs=max(8, options.runs // batch))


def stress_table(options: argparse.Namespace) -> None:
    """YOLO11n as more and more cells pass."""
    path = options.zoo / "models/yolo11n_fp32_640.onnx"
    pushed, plain = nms_onnx.append(path), nms_onnx.append(path, pushdown=False)
    everything = {
        name: with_confidence(each.model, each.record, 0.0) for name, each in (("plain", plain), ("ours", pushed))
    }
    cases = {
        "confidence 0.001, over the file as found": (path, nms_onnx.append(path, conf=0.001).model),
        "every cell passing, over `--no-pushdown`": tuple(everything.values()),
    }
    print("\n| YOLO11n | Other, ms | Ours, ms | Speed |\n|---|--:|--:|--:|")
    for label, (other, ours) in cases.items():
        first, second = timed({"other": other, "ours": ours}, options)
        print(f"| {label} | {first.median_ms:.2f} | {second.median_ms:.2f} | **{second.ratio:.2f}x** |", flush=True)
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, model in everything.items():
            onnx.save(model, file := Path(folder, "model.onnx"))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peaks[name] = pool.submit(peak_megabytes, file).result()
    print(f"\nPeak memory with every cell passing: {peaks['ours']:.0f} MB, against {peaks['plain']:.0f} MB unpushed.")


def peak_megabytes(path: Path) -> float:
    session = open_session(path, threads=1)
    for _ in range(5):
        session.run(None, {"images": np.random.default_rng(0).random((1, 3, 640, 640), np.float32)})
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def chart(ratios: dict[str, float]) -> str:
    bars = [(label, ratios[name]) for name, label in CHARTED.items() if name in ratios]
    left, top, unit = 120, 44, 460 / max(ratio for _, ratio in bars)
    bottom = top + 26 * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{bottom + 28}"',
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" rx="6" fill="white"/>',
        '<text x="12" y="24" font-size="15" font-weight="bold">Speed with NMS, over the same file without it</text>',
    ]
    for row, (label, ratio) in enumerate(bars):
        y = top + 26 * row
        parts += [
            f'<text x="{left - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{y}" width="{ratio * unit:.0f}" height="19" fill="#2a6fdb"/>',
            f'<rect x="{left}" y="{y}" width="{min(ratio, 1) * unit:.0f}" height="19" fill="#c9d3e0"/>',
            f'<text x="{left + ratio * unit + 6:.0f}" y="{y + 14}" font-weight="bold">{ratio:.2f}x</text>',
        ]
    caption = f'<text x="{left + unit:.0f}" y="{bottom + 14}" text-anchor="middle" fill="#555">1x: as found</text>'
    return "\n".join([*parts, caption, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--models", type=Path, help="time the models in this folder instead of the zoo's")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the names of the models to time")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs", type=int, default=128)
    parser.add_argument("--stress", action="store_true", help="also time YOLO11n at low thresholds")
    parser.add_argument("--chart", type=Path, help="write the README's chart here")
    parser.add_argument("--goals", nargs="*", choices=GOALS, help="time only these groups of models; default: all four")
    options = parser.parse_args()
    if options.goals is not None:
        goal_table(options.goals or list(GOALS), options)
        return
    paths = sorted((options.models or options.zoo / "models").glob("*.onnx"))
    ratios = model_table([path for path in paths if any(part in path.name for part in options.only)], options)
    if options.stress:
        stress_table(options)
    if options.chart:
        options.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
