"""What to tell someone whose model was not recognised. Only presets that fit are ever suggested."""

from nms_onnx.heads.matching import Finding
from nms_onnx.spec.head import Head


def advice(findings: list[Finding], anchors_given: bool = False) -> str:
    describe = "describe its outputs in a file, which `nms-onnx inspect MODEL --write-head head.toml` starts for you"
    if not findings:
        return f"To use it, {describe}. See docs/heads.md."
    if len(findings) == 1:
        lines = [f"Try --head {findings[0].head.name}, if it is {_family(findings[0])}."]
    else:
        lines = ["Try the one that it was trained as:"]
        lines += [f"  --head {finding.head.name}  for {_family(finding)}" for finding in findings]
        lines.append("Or give about 30 photos with --images and no --head, which often shows the right one.")
    if not anchors_given and any(finding.head.grid.anchors for finding in findings):
        lines.append("The file does not hold its anchors. If training used others, add them with --anchors.")
    return "\n".join([*lines, f"Otherwise {describe}. See docs/heads.md."])


def _family(finding: Finding) -> str:
    about = finding.form.traits.about
    return f"{about}, with anchors {anchors_text(finding.head)}" if finding.head.grid.anchors else about


def anchors_text(head: Head) -> str:
    """The anchors as --anchors takes them."""
    return " / ".join(" ".join(f"{width:g}x{height:g}" for width, height in level) for level in head.grid.anchors)
