"""What triton.py puts in the place of Triton's ONNX Runtime back end, which its wheel lacks."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        path = Path(arguments["model_repository"], arguments["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(path, options)
        self.names = [output["name"] for output in json.loads(arguments["model_config"])["output"]]

    def execute(self, requests):
        return [self._answer(request) for request in requests]

    def _answer(self, request):
        values = self.session.run(self.names, {tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        tensors = [triton.Tensor(name, np.array(value)) for name, value in zip(self.names, values, strict=True)]
        return triton.InferenceResponse(tensors)
