"""Loads and calls a model's folder by the rules of Triton's PyTorch back end.

They are those of ``src/pt/model_instance_state.cc`` in triton-inference-server/pytorch_backend, and those
that the server itself has for shapes and batches.
"""

import json
import re

import torch

from jitquant.passes import torchscript

TYPES = {"TYPE_BOOL": torch.bool, "TYPE_INT64": torch.int64, "TYPE_FP32": torch.float32}
_PORT = (
    r'(input|output) \{ name: "(\w+)" data_type: (\w+) dims: (\[[-\d, ]+\])( reshape \{ shape: \[\] \})? \}'
)
_OTHER_LINES = {
    'backend: "pytorch"',
    "dynamic_batching { }",
    "instance_group { kind: KIND_CPU }",
    'parameters { key: "DISABLE_OPTIMIZED_EXECUTION" value { string_value: "true" } }',
}


class Backend:
    def __init__(self, folder):
        self.ports, self.lines = (
            {"input": {}, "output": {}},
            (folder / "config.pbtxt").read_text().splitlines(),
        )
        for line in self.lines:
            if port := re.fullmatch(_PORT, line):
                self.ports[port[1]][port[2]] = TYPES[port[3]], [] if port[5] else json.loads(port[4])
            elif size := re.fullmatch(r"max_batch_size: (\d+)", line):
                self.max_batch_size = int(size[1])
            else:
                assert line in _OTHER_LINES
        assert ("dynamic_batching { }" in self.lines) == (self.max_batch_size > 0)
        with torch.inference_mode():
            self.model = torchscript.load(folder / "1" / "model.pt")
        # Every parameter is a tensor that the config names, even if it has a default.
        _, *parameters = self.model.forward.schema.arguments
        self.order = [each.name for each in parameters]
        assert {str(each.type) for each in parameters} == {"Tensor"}
        assert sorted(self.order) == sorted(self.ports["input"]) and self.ports["output"]

    def _check(self, kind, name, x):
        dtype, dims = self.ports[kind][name]
        shape = x.shape[1:] if self.max_batch_size else x.shape
        assert x.dtype == dtype and all(dim in (-1, size) for dim, size in zip(dims, shape, strict=True))

    def __call__(self, *requests):
        """The response to each request. They run as one batch."""
        for request in requests:
            for name in self.order:
                self._check("input", name, request[name])
        rows = [len(request[self.order[0]]) for request in requests]
        assert sum(rows) <= self.max_batch_size or (len(requests), self.max_batch_size) == (1, 0)
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            results = self.model(*(torch.cat([request[name] for request in requests]) for name in self.order))
        assert type(results) is tuple and all(isinstance(x, torch.Tensor) for x in results)
        responses = [{} for _ in requests]
        for name in self.ports["output"]:
            x = results[int(name.partition("__")[2])]
            self._check("output", name, x)
            for response, part in zip(responses, x.split(rows) if self.max_batch_size else [x], strict=True):
                response[name] = part
        return responses
