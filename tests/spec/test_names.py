import json

import pytest

import nms_onnx
from nms_onnx import InputError
from nms_onnx.spec.names import number_classes, read_names, read_numbered_names, stored_names
from nms_onnx.spec.settings import parse_settings
from tests import builders

NAMES = ("person", "traffic light", "no", "007")
CHILDREN = [{"id": i, "name": name, "supercategory": "things"} for i, name in enumerate(NAMES, 1)]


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
        ("a.txt", "1 person\n2 traffic light\n3 no\n4 007\n"),
        ("a.txt", "1 person\n2 traffic light\n5 no\n7 007\n"),
        ("a.txt", "3 007\n1 traffic light\n0 person\n2 no\n"),
        ("a.txt", "0. person\n1. traffic light\n2. no\n3. 007\n"),
        ("a.csv", 'id,name\n0,person\n1,"traffic light"\n2,no\n3,007\n'),
        ("a.txt", "0 : person\n1 : traffic light\n2 : no\n3 : 007\n"),
        ("a.tsv", "10\tperson\n20\ttraffic light\n30\tno\n40\t007\n"),
        ("a.csv", "Class Name;Colour;Class ID\ntraffic light;red;1\n;;\nperson;;0\nno;;2\n007;;3\n"),
        ("a.csv", "class,name\n0.0,person\n1.0,traffic light\n2.0,no\n3.0,007\n"),
        ("a.txt", "0,person,#ff0000\n1,traffic light,#00ff00\n2,no,#0000FF\n3,007,#000000\n"),
        ("a.txt", "[0] person\n[1] traffic light  # new\n[2] no\n[3] 007\n"),
        ("a.txt", "class 0: person\nclass 1: traffic light\nclass 2: no\nclass 3: 007\n"),
        ("a.txt", "0 -> person\n1 => traffic light\n2 \u2013 no\n3\uff1a007\n"),
        ("a.txt", "traffic light 2\nperson 1\nno 3\n007 4\n"),
        ("a.txt", "person - 0\ntraffic light - 1\nno - 2\n007 - 3\n"),
        ("a.txt", "names:\n- person\n- traffic light\n- no\n- 007\nnc: 4\n"),
        ("a.json", '{"classes": ["person", "traffic light", "no", "007"]}'),
        ("a.txt", "person,0\ntraffic light,1\nno,2\n007,3\n"),
        ("a.txt", "'person',\n'traffic light',\n'no',\n'007'\n"),
        ("a.txt", '"person"\n"traffic light"\n"no"\n"007"\n'),
        ("a.txt", "0: 'person',\n1: 'traffic light',\n2: 'no',\n3: '007',\n"),
        ("a.txt", "{0: 'person',\n 1: 'traffic light', 2: 'no',\n 3: '007'}\n"),
        ("a.py", "# Classes\nNAMES = ['person', 'traffic light', 'no', '007']\n"),
        ("a.txt", "names:\n- person\n- traffic light\n- no\n- 007\n"),
        ("a.txt", "# My classes\nperson\n#second\ntraffic light\n// more\nno\n007\n"),
        ("a.txt", "__background__\nperson\ntraffic light\nno\n007\n"),
        ("a.json", '{"no": 2, "person": 0, "traffic light": 1, "007": 3}'),
        ("a.json", '{"1": "person", "2": "traffic light", "3": "no", "4": "007"}'),
        (
            "a.json",
            json.dumps({"images": [], "categories": [{"id": 2 * i + 1, "name": NAMES[i]} for i in (3, 0, 1, 2)]}),
        ),
        (
            "roboflow.json",
            json.dumps({"categories": [{"id": 0, "name": "things", "supercategory": "none"}, *CHILDREN]}),
        ),
        ("labelmap.pbtxt", "".join(f"item {{\n  id: {i}\n  name: '{name}'\n}}\n" for i, name in enumerate(NAMES, 1))),
        ("a.pbtxt", "".join(f'item {{ name: "/m/{i}" id: {i} display_name: "{x}" }}' for i, x in enumerate(NAMES, 1))),
    ],
)
def test_names_files_as_people_save_them(tmp_path, file, text):
    (tmp_path / file).write_bytes(text.encode())
    assert read_numbered_names(tmp_path / file).for_classes(4) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("30 km/h", "50 km/h", "70 km/h"),
        ("class 0", "class 1"),
        ("Boeing 737", "Airbus 320"),
        ("#", "1", "'"),
        ("1.5 l", "7 up", "tea"),
    ],
)
def test_numbers_that_are_part_of_the_names_stay(tmp_path, names):
    (tmp_path / "a.txt").write_text("\n".join(names))
    assert read_names(tmp_path / "a.txt") == names


def test_names_that_are_numbers_may_come_first():
    assert read_numbered_names({"50": 1, "30": 0, "120": 2}).for_classes(3) == ("30", "50", "120")
    assert read_numbered_names({"0": 30, "1": 50}).for_classes(2) == ("30", "50")


def test_numbers_with_gaps_follow_the_models_class_count():
    numbered = read_numbered_names({1: "cat", 2: "dog", 4: "hen"})
    assert numbered.for_classes(3) == ("cat", "dog", "hen")
    assert numbered.for_classes(4) == ("cat", "dog", "2", "hen")
    assert numbered.for_classes(5) == ("0", "cat", "dog", "3", "hen")
    assert numbered.for_classes(6) is None
    with pytest.raises(InputError, match="2 names, numbered from 1 to 2, but the model has 3"):
        nms_onnx.inspect(builders.yolov8(), names={1: "cat", 2: "dog"})


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.txt", b"", "no list of names"),
        ("a.txt", "a\nb".encode("utf-16"), "not UTF-8"),
        ("a.json", b'{"1": "a", "2": "b"}', "Number the classes 0, 1, 2"),
        ("a.txt", b"0: a\n0: b", "the number 0 is given to 2 names"),
        ("a.txt", b"0: a\n1: b\nc", "'c' is not"),
        ("a.txt", b"10 cents\n20 dollars", "could be the class's, or part of its name"),
        ("a.txt", b"[open('x'), 'b']", "not a plain one"),
        pytest.param("a.yaml", b"names:\n" + b"- a\n" * 100_001, "past the limit", id="too many"),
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
