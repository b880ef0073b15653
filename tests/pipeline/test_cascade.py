"""`--cascade`: its nodes on built models with made-up probes, and its fitting on trained ones."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
from msgspec import structs

import nms_onnx
from nms_onnx import Detector, InputError, VerificationError
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.emit.pushdown import costs
from nms_onnx.emit.pushdown.cascade import CascadeReader
from nms_onnx.emit.pushdown.views import NoRule
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.request import read_request
from nms_onnx.ir.loading import load
from nms_onnx.pipeline.cascade import judging
from nms_onnx.pipeline.cascade.judging import count_identical
from nms_onnx.pipeline.emission import emit_model, find_branches, verify_result
from nms_onnx.pipeline.preparation import prepare_detector
from nms_onnx.runtime.media.photos import find_photos
from nms_onnx.spec.cascade import ESTIMATES, Probe
from nms_onnx.verification.tapping import with_taps
from tests import builders
from tests.pipeline.int8.quantisers import static_int8
from tests.support import DEMO, assert_proven, cli, runner


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for seed in range(16):
        make_scene(seed).image.save(folder / f"{seed:02}.bmp")
    return folder


@pytest.fixture(scope="module")
def fitted(scenes):
    with costs.use_costs(costs.ALWAYS_PUSH):
        return nms_onnx.append(DEMO, input="image", cascade=scenes, runtime_thresholds=True)


def with_random_probes(model, head=None, **options):
    """Each stands as far up its branch as it can, and passes about half of the cells."""
    detector = prepare_detector(import_detector(load(model), read_request(options, head=head)))
    random, names = np.random.default_rng(0), [branch.inputs[-1] for branch in find_branches(detector)]
    probes = (Probe(name, tuple(random.normal(0, 2, detector.network.shape(name)[1]).tolist()), -1.0) for name in names)
    return replace(detector, cascade=tuple(probes))


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (partial(builders.yolov8, batch=None, size=None), {"multi_label": True}),
        (partial(builders.yolov8, task="segment", opset=11), {"class_conf": {1: 0.1}}),
        (partial(builders.yolov8, task="pose"), {"input": "image", "tile": "96x64"}),
        (builders.yolov8, {"input": "image", "fixed_camera": True}),
        (builders.yolox, {}),
        (partial(builders.yolov5, raw=True, batch=None), {"head": "yolov5-raw"}),
    ],
)
def test_what_passes_the_probes_is_computed_exactly(always_push, build, options):
    detector = with_random_probes(build(), **options)
    assert_proven(verify_result(emit_model(detector), detector, []))


def test_the_estimates_are_the_stored_probes_and_decide_what_is_found(always_push):
    detector = with_random_probes(builders.yolov8(), method="none", conf=0.2)
    result, names = emit_model(detector), [probe.tensor for probe in detector.cascade]
    image = np.random.default_rng(1).random((1, 3, 64, 96), np.float32)
    got = runner(with_taps(result.model, [ESTIMATES, *names]))(images=image)
    logits = np.hstack([np.tensordot(x.weights, got[x.tensor][0], 1).ravel() + x.bias for x in result.record.cascade])
    np.testing.assert_allclose(got[ESTIMATES][0], 1 / (1 + np.exp(-logits)), atol=1e-5)
    scores = runner(builders.yolov8())(images=image)["output0"][0, 4:].max(axis=0)
    passes = got[ESTIMATES][0] > 0.2
    passes[[0, 96, 120]] = True  # the first cell of each level always does
    expected = np.sort(scores[passes & (scores > 0.2)])[::-1]
    assert 0 < len(expected) == got["num_dets"].item() < (scores > 0.2).sum()
    np.testing.assert_allclose(got["det_scores"][0, : len(expected)], expected, atol=1e-5)


def test_verification_rejects_a_graph_that_leaves_out_more(always_push, monkeypatch):
    screen = CascadeReader.screen
    monkeypatch.setattr(CascadeReader, "screen", lambda self, gate: screen(self, lambda scores: gate(scores * 0.3)))
    detector = with_random_probes(builders.yolov8())
    with pytest.raises(VerificationError, match="is not a candidate in the graph"):
        verify_result(emit_model(detector), detector, [])


@pytest.mark.parametrize("conf", [0.6, 0.25, 0.02])
def test_new_scenes_give_the_same_detections_at_any_threshold(fitted, conf):
    assert min(fitted.cascade.shares) < 0.3
    plain, cascaded = Detector(nms_onnx.append(DEMO, input="image", conf=conf, verify=False)), Detector(fitted)
    pairs = [(plain(scene), cascaded(scene, conf=conf)) for scene in (make_scene(x).image for x in range(100, 108))]
    assert sum(count_identical(*pair) for pair in pairs) >= 0.99 * sum(len(pair[0]) for pair in pairs) > 40


def test_appending_again_keeps_it_or_takes_it_away(fitted, always_push):
    again = nms_onnx.append(fitted, conf=0.4, size=256, batch="free")
    assert again.record.cascade == fitted.record.cascade and again.verification.detections
    without = nms_onnx.append(fitted, cascade="off", verify=False)
    assert without.record.cascade is None and not any("cascade" in node.name for node in without.model.graph.node)
    with pytest.raises(InputError, match=r'cannot be kept, since with target="gpu".*\n.*cascade="off"'):
        nms_onnx.append(fitted, target="gpu")


def test_int8_is_refused(fitted, scenes):
    for model, options in ((fitted, {"int8": scenes}), (DEMO, {"int8": scenes, "cascade": scenes})):
        with pytest.raises(InputError, match="a cascade gains nothing with `int8`"):
            nms_onnx.append(model, **options)
    with pytest.raises(InputError, match=r"cannot speed up .* since in int8"):
        nms_onnx.append(static_int8(onnx.load(DEMO)), cascade=scenes)


@pytest.fixture
def blinded(monkeypatch, always_push):
    choose = judging.choose_probe

    def too_strict(*given):
        choice = choose(*given)
        return choice._replace(probe=structs.replace(choice.probe, bias=choice.probe.bias - 2e3))

    monkeypatch.setattr(judging, "choose_probe", too_strict)


def test_one_that_loses_detections_is_not_saved(blinded, scenes, tmp_path, capsys):
    outcome = cli(capsys, "append", DEMO, "--cascade", scenes, "-o", tmp_path / "out.onnx")
    assert outcome.status == 1 and "are the same in the photos held back" in outcome.err
    assert not (tmp_path / "out.onnx").exists()


def test_verify_measures_what_it_loses(fitted, scenes, always_push):
    photos = sorted(scenes.iterdir())[:2]
    assert "are identical" in nms_onnx.verify(DEMO, fitted, images=photos).notes[-1]
    with pytest.raises(VerificationError, match=r"with its cascade, .* gives only"):
        nms_onnx.verify(DEMO, emit_model(with_random_probes(DEMO, input="image")), images=photos)


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (15, {}, "needs at least 16 photos"),
        (16, {}, "would save .* no time"),
        (16, {"target": "gpu"}, "no shape may depend on the photo"),
        (16, {"pushdown": False}, "builds on pushdown"),
    ],
)
def test_refusals(scenes, count, options, message):
    with pytest.raises(InputError, match=message):
        nms_onnx.append(DEMO, cascade=sorted(scenes.iterdir())[:count], **options)


def test_a_softmax_over_the_classes_is_refused():
    detector = import_detector(load(builders.yolov8()), read_request({}))
    head = structs.replace(detector.head, scores=structs.replace(detector.head.scores, activation="softmax"))
    with pytest.raises(NoRule, match="softmax"):
        find_branches(replace(detector, head=head))


def test_too_few_detections_are_refused(scenes, always_push):
    with pytest.raises(InputError, match="needs 20 detections to be judged on"):
        nms_onnx.append(DEMO, cascade=scenes, max_det=1)


def test_yolov8n_fitted_on_one_scene_finds_other_classes(zoo):
    model = zoo / "models" / "yolov8n_fp32_640.onnx"
    result = nms_onnx.append(model, input="image", size=448, cascade=zoo / "videos" / "square.mp4")
    plain, cascaded = Detector(nms_onnx.append(result, cascade="off", verify=False)), Detector(result)
    pairs = [(plain(photo), cascaded(photo)) for photo in find_photos(zoo / "coco")[:64]]
    assert sum(count_identical(*pair) for pair in pairs) >= 0.99 * sum(len(pair[0]) for pair in pairs) > 200
    assert result.pushdown.work_share > 0.3
