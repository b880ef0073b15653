"""Choosing how photos are prepared, from the file, its weights and the user's photos (docs/preprocessing.md)."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import asdict, replace

from nms_onnx.base.errors import InputError
from nms_onnx.heads.matching import Finding
from nms_onnx.host.probe import Probe
from nms_onnx.media.sources import Source
from nms_onnx.preprocessing.evidence import Undecided, from_evidence
from nms_onnx.preprocessing.forms import Scaling, other_order
from nms_onnx.preprocessing.plausible import Inspector
from nms_onnx.preprocessing.stem import Prologue
from nms_onnx.spec.head import Head, Preprocessing
from nms_onnx.spec.options import flag
from nms_onnx.spec.record import NetworkInput
from nms_onnx.spec.settings import Settings

KEYS = ("channels", "mean", "std", "fit", "pad")  # those that are also options


@dataclass(frozen=True)
class Choice:
    preprocessing: Preprocessing | None
    sources: dict[str, str] = field(default_factory=dict)  # by key: you, the file, the weights, the photos, the family
    evidence: tuple[str, ...] = ()


def choose_preprocessing(probe: Probe, finding: Finding, settings: Settings, photos: Sequence[Source] = ()) -> Choice:
    """What the user gives always wins. Raises InputError where the evidence contradicts every known form."""
    given = {key: getattr(settings, key) for key in KEYS if getattr(settings, key) is not None}
    usual = "the family" if finding.form.family_known else "common practice"
    sources = dict.fromkeys(KEYS, "you" if finding.preprocessing_given else usual)
    fixed = dict(given)
    if probe.network.dtype == "uint8":  # it cannot hold scaled pixels, so the network does that itself
        fixed = {"mean": (0,), "std": (1,)} | given
        sources |= {"mean": "the file", "std": "the file"}
    sources |= dict.fromkeys(given, "you")
    if not finding.preprocessings and not given and settings.input != "image":
        return Choice(None)
    forms = [_completed(form, fixed, finding.head, probe.network) for form in finding.preprocessings or [None]]
    if finding.preprocessing_given or not finding.preprocessings:
        return Choice(forms[0], sources)
    if fixed.keys() & {"mean", "std"}:
        prologue = Inspector(probe).prologue
        form = _likeliest_with(forms, finding.preprocessings, prologue)
        if prologue and prologue.swaps and "channels" not in given:
            return Choice(replace(form, channels=other_order(form.channels)), sources | {"channels": "the file"})
        return Choice(form, sources)
    try:
        candidate = from_evidence(probe, finding, forms, photos, keeps_channels="channels" in given)
    except Undecided:
        if finding.form.family_known or given or settings.input == "image":
            raise
        return Choice(None)  # the caller prepares the tensor, as it did for the original
    sources |= {"mean": candidate.source, "std": candidate.source}
    if candidate.form.channels != forms[0].channels:
        sources["channels"] = candidate.source
    return Choice(candidate.form, sources, candidate.evidence)


def _completed(
    form: Preprocessing | None, given: dict[str, object], head: Head, network: NetworkInput
) -> Preprocessing:
    steps = (asdict(form) if form else {}) | given
    if missing := [flag(key) for key in KEYS if key not in steps and key != "pad"]:
        raise InputError(
            f"nothing says how this model's photos are prepared. Give {', '.join(missing)} as it "
            "was trained, such as --channels rgb --mean 0 --std 255 --fit stretch."
        )
    try:
        result = msgspec.convert(steps, Preprocessing)
    except msgspec.ValidationError as error:
        raise InputError(f"cannot use --mean and --std: {error}.") from error
    if network.channels == 1 and max(len(result.mean), len(result.std)) > 1:
        if not given.keys() & {"mean", "std"} and form is not head.preprocessing:
            return replace(result, mean=result.mean[1:2], std=result.std[1:2])  # grey is mostly green
        raise InputError(f"{network.name!r} has one channel. Give --mean and --std as one number each.")
    if network.dtype == "uint8" and not (max(result.mean) <= 0 and (255 - min(result.mean)) / min(result.std) <= 255):
        raise InputError(f"{network.name!r} is uint8, which cannot hold {result}. Leave out --mean and --std.")
    if head.task.rotated and result.fit == "stretch":
        raise InputError("stretching does not map a rotated box back to a rectangle. Use --fit letterbox or top-left.")
    return result


def _likeliest_with(
    forms: list[Preprocessing], known: Sequence[Preprocessing], prologue: Prologue | None
) -> Preprocessing:
    """A settled scaling, with the channel order and fit of the known form that the network then gets, if any."""
    for form, original in zip(forms, known, strict=True):
        got = prologue.after(Scaling.of(form)) if prologue else Scaling.of(form)
        if got.is_near(Scaling.of(original)):
            return form
    return forms[0]
