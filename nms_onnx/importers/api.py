"""The one way from a detector file to an `ImportedDetector`."""

from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.importers.end2end.importer import import_end_to_end
from nms_onnx.importers.end2end.plugins import find_plugin, remove_plugin
from nms_onnx.importers.end2end.size_inputs import compute_size_inputs
from nms_onnx.importers.raw.importer import import_raw
from nms_onnx.importers.request import Request
from nms_onnx.importers.roundtrip.importer import import_written
from nms_onnx.ir.inputs import required_inputs
from nms_onnx.ir.loading import LoadedModel, stored_record
from nms_onnx.passes.canonicalise import canonicalise
from nms_onnx.verification.original import Original


def import_detector(found: LoadedModel, request: Request) -> ImportedDetector:
    """Work out what a file means, whether it has raw outputs, returns final detections, or is one that we wrote.

    Raises InputError where the file, its weights and the request's photos leave that open.
    """
    if record := stored_record(found):
        return import_written(found, record, request)
    plugin = find_plugin(found)
    network = canonicalise(remove_plugin(found, plugin) if plugin else found, request.input == "image")
    theirs = [*required_inputs(found.proto), *found.proto.graph.output]
    ours = [*network.proto.graph.input, *network.proto.graph.output]
    original = Original(found, {old.name: new.name for old, new in zip(theirs, ours, strict=False)})
    if found.proto.functions:  # whose thresholds could not be reached
        original = Original(network)
    imported = import_end_to_end(network, original, request, plugin)
    return imported or import_raw(compute_size_inputs(network, request), original, request.over(), request)
