"""A pass that changes the results must be caught, by its own check or by verification against the file as found."""

import pytest

import nms_onnx
from nms_onnx import InputError, VerificationError
from nms_onnx.core.errors import FallbackWarning
from nms_onnx.ir.editor import Editor
from nms_onnx.passes import canonicalise, speed
from nms_onnx.passes.runner import PassResult, run_pass
from tests import builders
from tests.support import traced_network


def edit_scores(editor, change):
    """Change the logits before the last Sigmoid."""
    name = [node for node in editor.nodes if node.op_type == "Sigmoid"][-1].input[0]
    editor.replace(name, change(editor.detach(name)))
    return 1


def scores_pass(change, inexact=None):
    def rewrite(traced):
        editor = Editor(traced.proto)
        edit_scores(editor, change)
        return PassResult(editor.finish(), ["changed"], inexact=inexact)

    return rewrite


def test_a_sound_pass_gives_a_new_network_and_leaves_the_old():
    before = traced_network(builders.yolov8())
    stored = before.proto.SerializeToString()
    after = run_pass(before, scores_pass(lambda x: x * 3.0 / 3.0))
    assert (after.notes, before.notes, before.proto.SerializeToString()) == (("changed",), (), stored)
    assert after.proto != before.proto
    assert after.reference is before.reference


def test_a_pass_with_nothing_to_do_costs_nothing():
    before = traced_network(builders.yolov8())
    assert run_pass(before, lambda _: None) is before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x + 0.05, "output 'output0' holds"),  # small beside the boxes' pixels, in the same output
        (lambda x: x.take([1, 0, 2], 1), "output 'output0' holds"),
        (lambda x: x.slice(0, 2, 1), "has shape"),
        (lambda x: x.reshape(11, 11), "does not run"),
    ],
)
def test_a_sabotaged_pass_is_caught(change, message):
    with pytest.raises(VerificationError, match=message):
        run_pass(traced_network(builders.yolov8(class_bias=-6.0)), scores_pass(change))


def test_an_inexact_pass_has_its_own_check_and_becomes_the_reference():
    seen = []
    after = run_pass(
        traced_network(builders.yolov8()), scores_pass(lambda x: x + 1.0, "it adds 1"), lambda *pair: seen.extend(pair)
    )
    assert after.reference is after is seen[1]
    assert after.inexact == "it adds 1"


@pytest.fixture
def sabotaged_rewrite(monkeypatch):
    monkeypatch.setitem(speed.REWRITES, "SPP", lambda rewriter: edit_scores(rewriter, lambda x: x + 0.5))


def test_a_rewrite_that_fails_its_check_is_left_out(sabotaged_rewrite):
    result = nms_onnx.append(builders.yolov8())
    assert "failed its check" in str(result.notes)
    assert result.verification.detections


def test_a_speed_up_that_crashes_is_left_out(monkeypatch):
    monkeypatch.setitem(speed.REWRITES, "SPP", lambda rewriter: [][0])
    with pytest.warns(FallbackWarning, match="list index out of range"):
        assert nms_onnx.append(builders.yolov8()).verification.detections


def test_verification_catches_what_a_check_misses(sabotaged_rewrite, monkeypatch):
    monkeypatch.setattr("nms_onnx.passes.equality.compare_outputs", lambda *_: None)
    with pytest.warns(FallbackWarning, match="more than the tolerance|candidate"):
        result = nms_onnx.append(builders.yolov8())
    assert result.pushdown.fell_back and "SPP" not in str(result.notes)


def test_the_regular_form_is_checked_against_the_file(monkeypatch):
    def sabotaged(network, wanted):
        editor = Editor(network.proto)
        edit_scores(editor, lambda x: x + 0.5)
        return PassResult(editor.finish())

    monkeypatch.setattr(canonicalise, "raise_opset", sabotaged)
    with pytest.raises(InputError, match="output 'output0' holds"):
        traced_network(builders.yolov8())
