"""`default_collate` takes over a batch's buffer, and the samples stay ordinary tensors."""

import torch
from torch.utils.data import default_collate

from h5feed import RowDataset
from oracle import assert_equal


def test_every_sample_is_a_plain_tensor_that_a_compiled_function_takes(train):
    samples = RowDataset(train.path, "x").__getitems__([3, 1])
    assert {type(each) for each in samples} == {torch.Tensor}
    assert_equal(torch.compile(lambda x: x * 2, backend="aot_eager")(samples[0]), train.x[3] * 2)
    assert default_collate(samples).data_ptr() == samples[0].data_ptr()


def test_other_tensors_are_stacked_as_ever(train):
    first, _ = RowDataset(train.path, "x").__getitems__([3, 1])
    batch = default_collate([first, torch.zeros(3, 5)])
    assert_equal(batch[0], train.x[3])
    assert not batch[1].any()
