"""An LSTM as an ONNX Runtime session: one node, whose weights are constants that it prepacks."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnxruntime  # type: ignore[import-untyped]
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic  # type: ignore[import-untyped]
from torch import Tensor, nn


def _model(lstm: nn.LSTM, inputs: dict[str, Tensor], outputs: list[str]) -> onnx.ModelProto:
    def stacked(name: str) -> Tensor:
        suffixes = ("_l0", "_l0_reverse")[: 1 + lstm.bidirectional]
        i, f, g, o = torch.stack([getattr(lstm, name + each) for each in suffixes]).chunk(4, 1)
        return torch.cat([i, o, f, g], 1).detach()

    biases = torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1)
    weights = {"W": stacked("weight_ih"), "R": stacked("weight_hh"), "B": biases}
    node = helper.make_node(
        "LSTM",
        ["X", *weights, "", *(name if name in inputs else "" for name in ("h", "c"))],
        [name if name in outputs else "" for name in ("Y", "Y_h", "Y_c")],
        hidden_size=lstm.hidden_size,
        direction="bidirectional" if lstm.bidirectional else "forward",
    )
    floats = onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [node],
        "lstm",
        [helper.make_tensor_value_info(name, floats, each.shape) for name, each in inputs.items()],
        [helper.make_tensor_value_info(name, floats, None) for name in outputs],
        [numpy_helper.from_array(each.numpy(), name) for name, each in weights.items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def session(lstm: nn.LSTM, inputs: dict[str, Tensor], outputs: list[str], *, int8: bool) -> Any:
    """`inputs` has X and perhaps the state h and c. `outputs` are among Y, Y_h and Y_c."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    model = _model(lstm, inputs, outputs)
    if int8:
        with TemporaryDirectory() as folder:
            path = Path(folder) / "int8.onnx"
            logging.disable(logging.WARNING)  # its advice to optimise the graph first
            quantize_dynamic(
                model, path, weight_type=QuantType.QInt8, per_channel=True, reduce_range=True
            )
            logging.disable(logging.NOTSET)
            model = onnx.load(path)
        assert [node.op_type for node in model.graph.node] == ["DynamicQuantizeLSTM"]
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
