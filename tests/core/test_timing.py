import pytest

from nms_onnx.core import timing


def test_rounds_rotate_and_only_the_calls_are_timed():
    clock, order = [0.0], []

    def call(name, seconds):
        def run(load):
            order.append(name)
            clock[0] += seconds * load

        return run

    def loads():
        for load in (1, 2, 11):
            clock[0] += 100
            yield load

    calls = {"a": call("a", 0.004), "b": call("b", 0.002), "c": call("c", 0.008)}
    found = timing.interleave(calls, loads(), warmup=1, clock=lambda: clock[0])
    assert "".join(order) == "abc" + "abc" + "bca" + "cab"
    assert [each.median_ms for each in found.values()] == pytest.approx([8, 4, 16])
    assert [each.ratio for each in found.values()] == pytest.approx([1, 2, 0.5])
    assert (found["a"].p95_ms, found["a"].runs) == (pytest.approx(40.4), 3)
