"""What `append --int8` says of its result."""

from dataclasses import dataclass

from nms_onnx.int8.agreement import Agreement


@dataclass(frozen=True)
class Int8Report:
    """Both models are complete ones, with the same options. Times are medians of one run on one CPU thread."""

    convolutions: int
    int8_convolutions: int
    photos: int  # as given: those that calibrated, those held back and those not used
    calibration_photos: int
    unused_photos: int
    agreement: float  # from 0 to 1
    held_back: Agreement  # the counts behind it
    float_ms: float
    int8_ms: float
    speedup: float  # below 1 where int8 is slower
    float_bytes: int
    int8_bytes: int
    notes: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        uses = f"{self.calibration_photos} calibrated it, {self.held_back.photos} were held back"
        if self.unused_photos:
            uses += f", {self.unused_photos} had no detections and were not used"
        verdict = f"{self.speedup:.2f}x as fast as" if self.speedup >= 1 else f"{1 / self.speedup:.2f}x SLOWER than"
        return [
            f"{self.int8_convolutions} of {self.convolutions} convolutions; of {self.photos} photos, {uses}",
            f"agrees with float on {self.held_back} in the photos held back",
            f"{verdict} float on one thread of this CPU: {self.int8_ms:.1f} ms against {self.float_ms:.1f} ms",
            f"{self.int8_bytes / 1e6:.2f} MB against {self.float_bytes / 1e6:.2f} MB",
            *self.notes,
        ]
