"""A result that runs its batches in groups goes through ``torch.export`` with that loop and equal bits."""

import batches
import pytest
import torch
from batches import MEAN, encoder, images, odd_texts, texts
from support import EVERY_LAYER, noise

import jitquant

small_groups = batches.small_groups
pytestmark = pytest.mark.usefixtures("small_groups")


def exported(model, samples, folder):
    """The result, the loaded file, and the file's input shapes."""
    result = jitquant.quantize(model, samples, target="turbo", **EVERY_LAYER)
    shapes = jitquant.export_pt2(result, folder / "m.pt2", samples).shapes
    program = torch.export.load(folder / "m.pt2")
    assert program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop)
    return result, program.module(), shapes


@pytest.mark.parametrize("ending", [MEAN, "self.head(x)[:, 0]", "self.head(x)"])
def test_texts_of_any_batch_size_length_and_mask(ending, tmp_path):
    result, module, shapes = exported(encoder(ending)[0], [texts(9, 4, 6)], tmp_path)
    assert [str(size)[:3] for size in shapes["ids"]] == ["1..", "1.."]
    with torch.no_grad():
        for ids, mask in odd_texts():
            if mask.dtype == torch.int64 and mask.is_contiguous():
                torch.testing.assert_close(module(ids, mask), result(ids, mask), rtol=0, atol=0)


def test_images_of_any_batch_size_and_resolution(tmp_path):
    result, module, _ = exported(images(), [noise(2, 3, 8, 8)], tmp_path)
    with torch.no_grad():
        for shape in [(1, 3, 8, 8), (19, 3, 8, 12), (3, 3, 40, 30)]:
            assert torch.equal(module(x := noise(*shape)), result(x))
