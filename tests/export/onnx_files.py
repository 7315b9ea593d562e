"""What the tests of ONNX files share."""

from collections import Counter

import onnx
import onnxruntime
import torch

import jitquant


def reference(model, inputs=None, **options):
    return jitquant.quantize(model, inputs, target="reference", cost_model=False, repair=False, **options)


def in_onnx_runtime(path, **feed):
    results = onnxruntime.InferenceSession(path).run(None, {name: x.numpy() for name, x in feed.items()})
    return [torch.from_numpy(result) for result in results]


def kernels(path):
    """How often ONNX Runtime runs each kind of op, once it has fused what it can."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".fused.onnx"))
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def matrices(path):
    """The dtype and size of each stored tensor that has several rows and columns."""
    graph = onnx.load(path).graph
    constants = [node.attribute[0].t for node in graph.node if node.op_type == "Constant"]
    arrays = map(onnx.numpy_helper.to_array, (*graph.initializer, *constants))
    return sorted((str(array.dtype), array.size) for array in arrays if array.squeeze().ndim > 1)


def input_shapes(path):
    """Each input's sizes, with None for a dynamic axis."""
    inputs = onnxruntime.InferenceSession(path).get_inputs()
    return {x.name: [size if isinstance(size, int) else None for size in x.shape] for x in inputs}
