"""Count the people who cross a line in a video, with ByteTrack from the `trackers` package.

    pip install "nms-onnx[video]" trackers
    nms-onnx append yolo11n.onnx -o people.onnx --input image --classes person --conf 0.1
    python count_people.py people.onnx door.mp4 0 400 1280 400

The four numbers are the line's two ends, x and y, in the video's pixels. With a line from left to right, "in" is up
the picture. The low --conf is on purpose: ByteTrack follows a half-hidden person by weak detections.
"""

import argparse

import supervision as sv
from trackers import ByteTrackTracker

from nms_onnx import Detector


def count(model: str, video: str, ends: list[float], name: str = "person") -> tuple[int, int]:
    """How many crossed inwards and outwards."""
    detector = Detector(model)
    if name not in (detector.names or ()):
        raise SystemExit(f"{model} has no class named {name!r}. Give the right one with --name.")
    wanted = detector.names.index(name)
    tracker = ByteTrackTracker(track_activation_threshold=0.5, high_conf_det_threshold=0.4)
    # People cross when their feet do, and must stay across for a few frames, or one who stands on the line would count.
    line = sv.LineZone(sv.Point(*ends[:2]), sv.Point(*ends[2:]), [sv.Position.BOTTOM_CENTER], 3)
    for frame, found in detector.video(video):
        tracked = tracker.update(found[found.classes == wanted].to_supervision(), timestamp=frame.time)
        line.trigger(tracked[tracked.tracker_id >= 0])  # the rest are not confirmed yet
    return line.in_count, line.out_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("video")
    parser.add_argument("ends", type=float, nargs=4, metavar="X_OR_Y")
    parser.add_argument("--name", default="person", help="the class to count")
    inwards, outwards = count(**vars(parser.parse_args()))
    print(f"{inwards} in, {outwards} out")
