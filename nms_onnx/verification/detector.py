"""Running a model from `append` beside the network that it was made from."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nms_onnx.core.errors import VerificationError
from nms_onnx.ir import topology
from nms_onnx.ir.inputs import describe_input, other_feeds
from nms_onnx.ir.layers import last_convolutions
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.quantisation import dequantiser_of
from nms_onnx.ir.running import Feeds, SubgraphRunner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.reference.decode import Decoded, decode
from nms_onnx.reference.fixed_camera import cut_window
from nms_onnx.reference.masks import finish_mask
from nms_onnx.reference.preprocess import Placement, place, preprocess_frame
from nms_onnx.runtime.outputs import read_rows
from nms_onnx.spec.record import IMAGE_INPUT, NetworkInput, Record
from nms_onnx.verification.candidates import FLOAT16, FLOAT32, Tolerance
from nms_onnx.verification.cases import SMALL_BATCH, Case, steps_of
from nms_onnx.verification.checking import Checker
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import Runtime
from nms_onnx.verification.selection import compare_output
from nms_onnx.verification.tapping import pass_everything

_GREY_LEVELS = 2.0  # accelerators resize in float16, and files of format 1 in uint8
_MASK_LEVELS = {FLOAT32.name: 2, FLOAT16.name: 32}  # of 255. In float16 a sample's position is coarse.
_STEP_TRIALS = 8
_COMPARED = 8  # masks of each image, spread over its rows


class Observation(NamedTuple):
    """One case, run at the model's own thresholds."""

    outputs: Feeds  # with the tapped tensors
    image: np.ndarray  # the network's input
    placement: Placement | None  # of a frame in that input, with `--input image`
    truth: Sequence[Decoded] | None  # the reference's decoding of the network's outputs, for each image


class DetectorChecker(Checker):
    def __init__(
        self,
        network: TracedModel,
        written: LoadedModel,
        record: Record,
        runtime: Runtime,
        tolerance: Tolerance,
        report: Verification,
    ) -> None:
        super().__init__(written, record, runtime, tolerance, report)
        assert record.head and record.input
        self.network, self.head, self.input = network, record.head, record.input
        self._run_network = runtime.open(network.reference) if report.compared_with_original else None

    def observe(self, case: Case, needs_outputs: bool = True) -> Observation:
        """Run both models, and check the network's input and the mask prototypes on the way.

        Without `needs_outputs`, the written model is run only if it is what prepares the network's input.
        """
        outputs = self.run(case, self.record.settings) if needs_outputs or case.geometry else {}
        name = self.input.name
        image = outputs[name] if case.geometry else case.feeds[name]
        placement = compare_network_input(image, case, self.record, self.report) if case.geometry else None
        if self._run_network is None:
            return Observation(outputs, image, placement, None)
        raw, size = self._run_reference(image, case.batch), size_of(image, self.input)
        if (prototypes := self.head.masks.prototypes) and outputs:
            expected = raw[prototypes].astype(np.float32)
            compare_output("mask_prototypes", outputs.get("mask_prototypes"), expected, self.tolerance.coefficient[0])
        if any(node.op_type == "QuantizeLinear" for node in self.network.made_by.values()):
            feeds = {name: image, **other_feeds(self.network.proto, case.batch)}
            self.step_tolerance = partial(self._effect_of_one_step, feeds, case.batch)
        return Observation(
            outputs, image, placement, [decode(self.head, raw, size, each) for each in range(case.batch)]
        )

    def _run_reference(self, images: np.ndarray, batch: int) -> Feeds:
        """A large batch is run an image at a time where it can be, which is quicker, and runs a repeated image once."""
        assert self._run_network
        reference, name = self.network.reference, self.input.name
        mixes_images = any(node.op_type == "DynamicQuantizeLinear" for node in reference.made_by.values())
        if batch <= SMALL_BATCH or mixes_images or describe_input(reference.proto).batch:
            return self._run_network({name: images, **other_feeds(self.network.proto, batch)})
        results: list[Feeds] = []
        for number, image in enumerate(images):
            is_repeat = number and np.array_equal(image, images[number - 1])
            feeds = {name: image[None], **other_feeds(reference.proto, 1)}
            results.append(results[-1] if is_repeat else self._run_network(feeds))
        return {output: np.concatenate([each[output] for each in results]) for output in results[0]}

    def check_masks(self, case: Case, seen: Observation) -> None:
        record, levels, size = self.record, _MASK_LEVELS[self.tolerance.name], size_of(seen.image, self.input)
        placement = seen.placement or place(size, size, "stretch")
        if not compare_masks(seen.outputs, record, placement, case.batch, levels) and not case.blank:
            compare_masks(self.run(case, pass_everything(record.settings)), record, placement, case.batch, levels)

    def _effect_of_one_step(self, feeds: Feeds, batch: int, boxes: np.ndarray) -> Tolerance:
        """The most that any of `boxes` changes when each value of the last convolutions moves by one int8 step.

        Where the last convolution's own result is not rounded, its input is moved instead.
        """
        network, random, size = self.network, np.random.default_rng(0), size_of(feeds[self.input.name], self.input)
        read_by, steps = topology.readers(network.proto.graph.node), {}
        for name in last_convolutions(network)[0]:
            rounder = next((node for node in read_by[name] if node.op_type == "QuantizeLinear"), None)
            node = network.made_by[name]
            rounder = rounder or dequantiser_of(network, node.input[0])
            if rounder is not None and (step := network.constant(rounder.input[1])) is not None:
                steps[name if rounder.op_type == "QuantizeLinear" else node.input[0]] = step.max()
        if not steps:
            return self.tolerance
        values = SubgraphRunner(network, steps, feeds)()
        run = SubgraphRunner(network, network.outputs, feeds | values)
        moved = (
            {x: values[x] + steps[x] * random.choice(np.array([-1, 1], np.float32), values[x].shape) for x in steps}
            for _ in range(_STEP_TRIALS)
        )
        trials = [[decode(self.head, raw, size, image) for image in range(batch)] for raw in map(run, [{}, *moved])]

        def largest(field: str, least: tuple[float, float]) -> tuple[float, float]:
            found = np.array([[getattr(image, field)[boxes] for image in trial] for trial in trials])
            return least[0] + float(np.nanmax(np.abs(found - found[0]))), least[1]

        usual = self.tolerance
        extras = largest("extras", usual.coefficient) if self.head.task.output else usual.coefficient
        coordinate = max(largest("boxes", usual.coordinate), extras if self.head.task.has_keypoints else (0, 0))
        return Tolerance("one int8 step", largest("scores", usual.score), coordinate, extras)


def size_of(tensor: np.ndarray, network: NetworkInput) -> tuple[int, int]:
    return tensor.shape[network.axes.index("w")], tensor.shape[network.axes.index("h")]


def compare_network_input(
    got: np.ndarray, case: Case, record: Record, report: Verification, limit: tuple[int, int] | None = None
) -> Placement:
    """Raise VerificationError unless `got` is what the reference makes of the case's frames. `limit` is a tile's."""
    steps, network = steps_of(record), record.input
    assert network and case.geometry
    std = np.array(steps.std, np.float32).reshape(-1, *[1, 1] * network.axes.endswith("chw"))
    for image, buffer in enumerate(buffers := case.feeds[IMAGE_INPUT]):
        if not image or not np.array_equal(buffer, buffers[image - 1]):  # a fixed batch is filled with repeats
            expected, placement = preprocess_frame(buffer, case.geometry, record.settings, steps, network, limit)
        if case.window:
            expected, placement = cut_window(expected, placement, network, case.window)
        ours = got[image : image + 1] if network.axes[0] == "n" else got
        if ours.shape != expected.shape:
            raise VerificationError(f"the network's input has shape {list(ours.shape)}, not {list(expected.shape)}.")
        gap = float((np.abs(ours.astype(np.float32) - expected) * std).max())
        if not gap <= _GREY_LEVELS + 0.25:
            raise VerificationError(f"the network's input is {gap:.3g} grey levels from the reference's preprocessing.")
        report.pixel_difference = max(report.pixel_difference or 0.0, gap)
    return placement


def compare_masks(outputs: Feeds, record: Record, placement: Placement, batch: int, levels: int) -> int:
    """Returns the number of masks compared. A value may be `levels` of 255 off."""
    side, got = record.settings.masks, outputs.get("det_masks")
    assert side
    shape = (batch, record.settings.max_det, side, side)
    if got is None or got.shape != shape or got.dtype != np.uint8:
        raise VerificationError(f"the output det_masks is missing, or is not uint8 {list(shape)}.")
    compared = 0
    for image in range(batch):
        boxes, _, _, coefficients = read_rows(outputs, image, record)
        assert coefficients is not None
        if got[image, len(boxes) :].any():
            raise VerificationError(f"det_masks[{image}] is not zero after its {len(boxes)} detections.")
        for row in np.linspace(0, len(boxes) - 1, min(len(boxes), _COMPARED), dtype=int):
            expected = finish_mask(boxes[row], coefficients[row], outputs["mask_prototypes"][image], placement, side)
            gap = np.abs(got[image, row].astype(int) - expected).max()
            if gap > levels:
                raise VerificationError(f"det_masks[{image}, {row}] is up to {gap} of 255 from the reference's mask.")
            compared += 1
    return compared
