"""Time appended models against the files as found, and print the tables of docs/performance.md.

    python -m scripts.benchmarks.models ZOO [--chart docs/speed.svg] [--threads 2] [--only yolo11n] [--stress]
    python -m scripts.benchmarks.models ZOO --goals [export dynamic static faces] --runs 32

Each row is one interleaved run of `nms_onnx.bench` on real photos.
"""

import argparse
import tempfile
from html import escape
from pathlib import Path

import onnx

import nms_onnx
from nms_onnx.ir.editor import Editor
from nms_onnx.pipeline.results import Result
from nms_onnx.verification.tapping import with_confidence
from scripts.benchmarks.harness import (
    HEADS,
    ULTRALYTICS_EXPORT,
    YOLO11N,
    make_parser,
    print_header,
    print_row,
    print_speed,
    print_speed_header,
    run_python,
)

AS_FOUND = "the file as found, without NMS"
GOALS = {
    "export": ["yolo11n_fp32_640"],
    "dynamic": ["yolov8n_int8dyn_opset11"],
    "static": ["yolov8n_qdq_320", "yolo11n-face_qdq_640"],
    "faces": ["blazeface_128", "yunet_n_dynamic", "retinaface_mnet025"],
}
RUN_ON_NOISE = """
import sys, numpy as np
from nms_onnx.core.sessions import open_session
session = open_session(sys.argv[1], threads=1)
for _ in range(5):
    session.run(None, {"images": np.random.default_rng(0).random((1, 3, 640, 640), np.float32)})
"""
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


def cut_to_scores(result: Result) -> onnx.ModelProto:
    """The floor: the model cut down to which boxes pass, and to its prototypes if it has any."""
    editor = Editor(result.model)
    kept = [output.name for output in editor.outputs if output.name == "mask_prototypes"]
    editor.set_outputs([*kept, result.record.taps.candidates["mask"]])
    return editor.finish()


def print_models(paths: list[Path], options: argparse.Namespace) -> dict[str, float]:
    print_header("Model", "As found, ms", "With NMS, ms", "Speed", "`--no-pushdown`", "Scores alone")
    ratios: dict[str, float] = {}
    for path in paths:
        head = HEADS.get(path.stem)
        result = nms_onnx.append(path, head=head)
        plain = nms_onnx.append(path, head=head, pushdown=False, verify=False)
        models = {"found": path, "ours": result.model, "plain": plain.model, "floor": cut_to_scores(result)}
        for batch in (
            (1, 4) if "yolov8n" in path.stem and result.record.input and result.record.input.batch is None else (1,)
        ):
            found, ours, unpushed, floor = time_models(models, options, batch)
            ratios.setdefault(path.stem, ours.ratio)
            label = path.stem if batch == 1 else f"{path.stem}, batch {batch}"
            speeds = (f"{each.ratio:.2f}x" for each in (ours, unpushed, floor))
            print_row(label, f"{found.median_ms:.2f}", f"{ours.median_ms:.2f}", *speeds)
    return ratios


def print_goals(groups: list[str], options: argparse.Namespace) -> None:
    print_speed_header()
    for group in groups:
        for name in GOALS[group]:
            path = options.zoo / "models" / f"{name}.onnx"
            label, other = (
                ("Ultralytics' export with NMS", options.zoo / ULTRALYTICS_EXPORT)
                if group == "export"
                else (AS_FOUND, path)
            )
            model = nms_onnx.append(path, head=HEADS.get(name), trim_padding=False, verify=False).model  # same pixels
            print_speed(name, label, *time_models({"other": other, "ours": model}, options))


def time_models(models: dict, options: argparse.Namespace, batch: int = 1) -> list:
    images = options.zoo / "coco/images"
    return nms_onnx.bench(models, images, threads=options.threads, batch=batch, runs=max(8, options.runs // batch))


def print_stress(options: argparse.Namespace) -> None:
    """YOLO11n as more and more cells pass."""
    path = options.zoo / YOLO11N
    pushed, plain = nms_onnx.append(path), nms_onnx.append(path, pushdown=False)
    everything = {
        name: with_confidence(each.model, each.record, 0.0) for name, each in (("plain", plain), ("ours", pushed))
    }
    cases = {
        ("YOLO11n at confidence 0.001", AS_FOUND): (path, nms_onnx.append(path, conf=0.001).model),
        ("YOLO11n with every cell passing", "`--no-pushdown`"): tuple(everything.values()),
    }
    print_speed_header()
    for labels, (other, ours) in cases.items():
        print_speed(*labels, *time_models({"other": other, "ours": ours}, options))
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, model in everything.items():
            onnx.save(model, file := Path(folder, "model.onnx"))
            peaks[name] = run_python(RUN_ON_NOISE, file).peak_megabytes
    print(f"\nPeak memory with every cell passing: {peaks['ours']:.0f} MB, against {peaks['plain']:.0f} MB unpushed.")


def draw_chart(ratios: dict[str, float]) -> str:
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
    parser = make_parser(__doc__)
    parser.add_argument("--models", type=Path, help="time the models in this folder instead of the zoo's")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the names of the models to time")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs", type=int, default=128)
    parser.add_argument("--stress", action="store_true", help="also time YOLO11n at low thresholds")
    parser.add_argument("--chart", type=Path, help="write the README's chart here")
    parser.add_argument("--goals", nargs="*", choices=GOALS, help="time only these groups of models; default: all four")
    options = parser.parse_args()
    if options.goals is not None:
        print_goals(options.goals or list(GOALS), options)
        return
    paths = sorted((options.models or options.zoo / "models").glob("*.onnx"))
    ratios = print_models([path for path in paths if any(part in path.name for part in options.only)], options)
    if options.stress:
        print_stress(options)
    if options.chart:
        options.chart.write_text(draw_chart(ratios))


if __name__ == "__main__":
    main()
