import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from nms_onnx.core.sessions import open_session
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor

X = np.array([1, -2], np.float32)


@pytest.fixture
def model():
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17], metadata_props: ["author": "me"]>
        chain (float[2] x) => (float[2] y) { a = Mul(x, w)  b = Relu(a)  y = Neg(b) }
    """)
    model.graph.initializer.append(numpy_helper.from_array(np.float32([3, 3]), "w"))
    before = model.SerializeToString()
    yield model
    assert model.SerializeToString() == before


def results(model, **feeds):
    return [each.tolist() for each in open_session(model.SerializeToString(), threads=1).run(None, feeds or {"x": X})]


def operators(model):
    return [node.op_type for node in model.graph.node]


def test_an_editor_that_edits_nothing_gives_the_same_model(model):
    assert Editor(model).finish().graph.node == model.graph.node
    assert Editor(model).finish().metadata_props == model.metadata_props


def test_a_replacement_takes_the_name_and_the_old_nodes_go(model):
    editor = Editor(model)
    editor.replace("b", editor.tensor("x") + 5.0)
    edited = editor.finish()
    onnx.checker.check_model(edited)
    assert (operators(edited), edited.graph.node[0].output, results(edited)) == (["Add", "Neg"], ["b"], [[-6, -3]])
    assert "w" not in [tensor.name for tensor in edited.graph.initializer]


def test_new_nodes_read_replacements_too(model):
    editor = Editor(model)
    editor.replace("y", editor.tensor("b") * 2.0)
    editor.replace("b", editor.tensor("a"))
    editor.replace("a", editor.tensor("x"))
    assert results(editor.finish()) == [[2, -4]]


def test_detach_keeps_the_old_value(model):
    editor = Editor(model)
    editor.replace("b", editor.detach("b") + 1.0)
    editor.replace("w", editor.detach("w") * 2.0)
    assert results(editor.finish()) == [[-7, -1]]


@pytest.mark.parametrize("source", ["x", "a", "w"])
def test_an_output_keeps_its_name_whatever_replaces_it(model, source):
    editor = Editor(model)
    editor.replace("y", editor.tensor(source))
    edited = editor.finish()
    assert edited.graph.output[0].name == "y"
    assert results(edited) == [{"x": [1, -2], "a": [3, -6], "w": [3, 3]}[source]]


def test_a_tensor_cannot_replace_itself(model):
    editor = Editor(model)
    editor.replace("b", editor.tensor("b"))
    with pytest.raises(ValueError, match="detach"):
        editor.finish()


def test_cut_and_expose(model):
    editor = Editor(model)
    editor.cut("a", FLOAT, [2])
    editor.expose(["b", "y"])
    edited = editor.finish(drop_unused_inputs=True)
    assert operators(edited) == ["Relu", "Neg"]
    assert results(edited, a=X) == [[-1, 0], [1, 0]]


def test_an_input_can_be_computed_from_a_new_one(model):
    editor = Editor(model)
    editor.replace("x", editor.cut("half", FLOAT, [2]) * 2.0)
    editor.set_outputs(["a"])
    editor.rename({"a": "tripled"})
    edited = editor.finish()
    assert [value.name for value in (*edited.graph.input, *edited.graph.output)] == ["half", "tripled"]
    assert results(edited, half=X) == [[6, -12]]


def test_one_reader_of_a_weight_can_be_given_another(model):
    editor = Editor(model)
    editor.set_input(editor.made_by["a"], 1, np.float32([-1, -1]))
    editor.expose(["w"])
    assert results(editor.finish()) == [[0, -2], [3, 3]]
