import pytest

import nms_onnx
from nms_onnx import InputError
from nms_onnx.spec.names import number_classes, read_names, stored_names
from nms_onnx.spec.settings import parse_settings
from tests import builders

NAMES = ("person", "traffic light", "no", "007")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("a.txt", "person\ntraffic light\nno\n007"),
        ("a.names", "\ufeffperson \r\n\r\ntraffic light\r\nno\r\n007\r\n\r\n"),
        ("a.txt", "0 person\n1 traffic light\n2 no\n3 007\n"),
        ("a.txt", "0: person\n1: traffic light\n2: no\n3: 007\n"),
        ("a.JSON", '\ufeff["person", "traffic light", "no", "007"]'),
        ("a.json", '{"1": "traffic light", "0": "person", "2": "no", "3": "007"}'),
        ("data.yaml", "nc: 4\r\nnames: [person, traffic light, no, 007]\r\n"),
        ("data.YML", "path: x\nNames:\n  0: person\n  1: traffic light\n  2: no\n  3: 007\n"),
    ],
)
def test_names_files_as_people_save_them(tmp_path, file, text):
    (tmp_path / file).write_bytes(text.encode())
    assert read_names(tmp_path / file) == NAMES


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.txt", b"", "no list of names"),
        ("a.txt", "a\nb".encode("utf-16"), "not UTF-8"),
        ("a.json", b'{"1": "a", "2": "b"}', "not numbered 0, 1, 2"),
        ("a.json", b'["a", ', "cannot read class names"),
        ("a.yaml", b"names: [[a]]", "no list of names"),
    ],
)
def test_bad_names_files(tmp_path, file, content, message):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_names(tmp_path / file)


def test_stored_names_are_never_run(tmp_path):
    assert stored_names({"names": f"open({str(tmp_path / 'ran')!r}, 'w')"}) is None
    assert not (tmp_path / "ran").exists()


def test_classes_by_name_or_number():
    settings = number_classes(parse_settings({"classes": "Traffic Light, 0", "class_conf": "no=.5"}), NAMES, 4)
    assert (settings.classes, settings.class_conf) == (("0", "1"), {"2": 0.5})
    with pytest.raises(InputError, match="Did you mean 'person'"):
        number_classes(parse_settings({"classes": "persn"}), NAMES, 4)
    with pytest.raises(InputError, match="from 0 to 3"):
        number_classes(parse_settings({"classes": [4]}), NAMES, 4)


def test_a_name_that_is_also_a_number_is_not_guessed():
    digits = ("1", "2", "0")
    with pytest.raises(InputError, match="both a class number and the name"):
        number_classes(parse_settings({"classes": "1"}), digits, 3)
    assert number_classes(parse_settings({"classes": "#1"}), digits, 3).classes == ("1",)


def test_the_count_must_match():
    with pytest.raises(InputError, match="2 names, but the model has 3"):
        nms_onnx.inspect(builders.yolov8(), names=["a", "b"])
    assert nms_onnx.inspect(builders.ultraface(), names=["background", "cat"]).record.names == ("cat",)
    assert nms_onnx.inspect(builders.ultraface()).record.names == ("face",)
