"""No part of an address but its scheme, host and port is ever shown. Only this test's own servers are opened."""

import json
from pathlib import Path

import pytest
import typer
from PIL import Image

import nms_onnx
from nms_onnx import Detector, InputError
from nms_onnx.cli import app
from nms_onnx.core.addresses import redact_address, refuse_address
from tests import patches, support
from tests.support import DEMO
from tests.videos import NO_LENGTH, serving, write_video

TAILS = ["/a?user=a@b.c&password=SECRET", "/a?u=1&pwd=Sun@SECRET", "/user=admin_password=SECRET_channel=1.sdp"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # the commands change it
    patches.saved(tmp_path / "m.onnx")
    Image.fromarray(patches.photo()).save("1.png")
    Path("labels.json").write_text(json.dumps(patches.labels(["1.png"])))


@pytest.fixture(scope="module")
def host():
    with serving(b"RTSP/1.0 401 Unauthorized\r\nCSeq: 1\r\n\r\n") as own:
        yield own


def assert_discreet(error):
    """Error trackers and debuggers also show the exceptions that a traceback would hide."""
    assert "SECRET" not in f"{error} {error!r}"
    for earlier in filter(None, (error.__cause__, error.__context__)):
        assert_discreet(earlier)


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://camera.local:554/1", "rtsp://camera.local:554"),
        ("rtsp://admin:p@s s:w@camera:554/user=a_password=X.sdp", "rtsp://camera:554"),
        ("http://admin:x@[::1]:80?token=X#Y", "http://[::1]:80"),
        ("http://192.0.2.1:80/a?user=a@b.c&password=X", "http://192.0.2.1:80"),
        ("http://camera/a?pwd=Sun@X", "http://..."),
        ("rtsp://admin:12/34@camera/1", "rtsp://..."),
        ("rtsp://john.doe:12#34@camera/1", "rtsp://..."),
        ("rtsp://admin:p@ss?word@camera/1", "rtsp://..."),
        ("rtsp://admin:/x@camera/1", "rtsp://..."),
        ("rtsp://admin:half", "rtsp://..."),
        ("rtsp://camera;password=X", "rtsp://..."),
    ],
)
def test_a_host_is_shown_only_where_it_cannot_be_part_of_a_password(address, shown):
    assert redact_address(address) == shown


def test_mistyped_addresses_are_refused_and_odd_paths_are_not():
    address = "rtsp://admin:SECRET@camera/1"
    mistyped = [f" {address}", f"'{address}'", f"rtspsrc location={address}", address[7:], "camera/a?pwd=SECRET"]
    for text in (*mistyped, Path(address), Path(address).absolute(), address.replace("//", "\\")):
        with pytest.raises(InputError) as refusal:
            refuse_address(text)
        assert_discreet(refusal.value)
    Path("backup:").mkdir()
    refuse_address("backup:/new.json", "C:/photos", "12:30@2x.png", "logo@2x.png", "cam1:a.mp4")


def test_cameras_are_numbered_and_their_passwords_reach_no_output(capfd):
    with serving(NO_LENGTH + write_video(Path("a.flv"), [patches.photo()] * 2).read_bytes()) as host:
        addresses = [f"http://admin:SECRET@{host}/", *(f"http://{host}{tail}" for tail in TAILS)]
        outcome = support.cli(capfd, "detect", "m.onnx", *addresses, "--json", "out.json", "--draw", "drawn")
    assert (outcome.status, "SECRET" in outcome.out + outcome.err) == (0, False)
    names = {each["file_name"] for each in json.loads(Path("out.json").read_text())}
    assert names == {f"http://{host}#{number}" for number in (1, 2, 3, 4)}
    drawn = {path.name for path in Path("drawn").iterdir()}
    assert drawn == {f"http-127-0-0-1-{host.partition(':')[2]}-{number}.mp4" for number in (1, 2, 3, 4)}


@pytest.mark.parametrize("tail", TAILS)
def test_a_camera_that_refuses_is_named_without_its_password(capfd, host, tail):
    status, out, err = support.cli(capfd, "detect", "m.onnx", f"rtsp://{host}{tail}")
    assert (status, f"rtsp://{host}#1: Server returned 401" in err, "SECRET" in out + err) == (2, True, False)
    with pytest.raises(InputError, match="401") as refusal:
        list(Detector("m.onnx").video(f"rtsp://{host}{tail}"))
    assert_discreet(refusal.value)


def test_no_command_or_option_quotes_an_address(capsys, host):
    address, before = f"rtsp://admin:SECRET@{host}/1", set(Path().iterdir())
    lines = [[address], ["detect", address, "m.onnx"], ["detect", "m.onnx", f"rtsp://{host}/?pwd=my", "SECRET"]]
    for name, command in typer.main.get_command(app).commands.items():
        start = [name, "m.onnx", "1.png"] if name == "detect" else [name, "m.onnx"]
        lines.append([name, address])
        for flag in (each.opts[0] for each in command.params if each.opts[0][0] == "-" and not each.is_flag):
            lines += [[*start, flag, address], [*start, f"{flag}={address}"]]
    assert len(lines) > 100
    for line in lines:
        status, out, err = support.cli(capsys, *line)
        assert (status, "SECRET" in out + err, set(Path().iterdir())) == (2, False, before), line


CALLS = {
    "Detector": lambda address: Detector(address),
    "photo": lambda address: Detector("m.onnx")(address),
    "video": lambda address: list(Detector("m.onnx").video(Path(address))),
    "append": lambda address: nms_onnx.append(address),
    "output": lambda address: nms_onnx.append(DEMO, address),
    **{
        key: lambda address, key=key: nms_onnx.append(DEMO, **{key: address})
        for key in ("images", "int8", "names", "head")
    },
    "split": lambda address: nms_onnx.split(DEMO, address),
    "write_head": lambda address: nms_onnx.write_head(DEMO, address),
    "triton": lambda address: nms_onnx.write_triton_repository("m.onnx", address),
    "bench": lambda address: nms_onnx.bench(DEMO, address),
    "data": lambda address: nms_onnx.evaluate("m.onnx", data=f"{address}.json"),
    "labels": lambda address: nms_onnx.evaluate("m.onnx", "1.png", address),
    "labelled": lambda address: nms_onnx.evaluate("m.onnx", address, "labels.json"),
    "yolo": lambda address: nms_onnx.evaluate("m.onnx", address, "."),
    "chart": lambda address: nms_onnx.tune("m.onnx", "1.png", "labels.json", draw=address),
}


@pytest.mark.parametrize("name", CALLS)
def test_python_refuses_an_address_where_a_path_belongs(host, name):
    with pytest.raises(InputError, match=f"the address rtsp://{host} cannot be used here") as refusal:
        CALLS[name](f"rtsp://admin:SECRET@{host}/1")
    assert_discreet(refusal.value)
