"""Computing a head only at the cells that pass the gate (nms_onnx/README.md).

`walk` restates the network's nodes as steps on columns of per-cell values, by the `rules`. `lowering` emits those steps
again: for every cell where the gate needs them, and for the passing cells alone elsewhere. `plan` says where to stop.
"""
