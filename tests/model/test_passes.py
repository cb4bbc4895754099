"""The pass from attention over a cache to paged attention."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from pteline.errors import InputError
from pteline.model.trace.paged_attention import to_paged_attention
from pteline.model.trace.paged_operator import PAGED_ATTENTION
from pteline.model.trace.tracing import trace_step
from tiny import random_tokens
from traced_table import ROWS, new_model

TABLES = ["tokens", "positions", "block_tables", "past_lengths", "sequence_starts"]


class Step(nn.Module):
    """Two layers that have no config: 6 heads of 10 share 2 KV heads, and the second layer takes `mask`."""

    def __init__(self, mask):
        super().__init__()
        self.table, self.mask = nn.Embedding(50, 100), mask

    def forward(self, input_ids, past):
        q, k, v = self.table(input_ids).view(-1, 10, 1, 10).split([6, 2, 2], 1)
        for number, (keys, values) in enumerate(past):
            keys, values = (torch.cat(pair, 2).repeat_interleave(3, 1) for pair in ((keys, k), (values, v)))
            mask = self.mask(torch.arange(keys.shape[2])[None], keys.shape[2], q) if number else None
            q = functional.scaled_dot_product_attention(q, keys, values, mask, scale=0.7)
        return q.flatten(1)[:, None]


def converted(mask):
    inputs = (torch.zeros(2, 1, dtype=torch.int64), [[torch.zeros(2, 2, 5, 10) for _ in "kv"] for _ in range(2)])
    shapes = ({0: Dim.DYNAMIC}, [[{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}] * 2] * 2)
    return to_paged_attention(torch.export.export(Step(mask), inputs, dynamic_shapes=shapes).run_decompositions({}), 40)


def test_sizes_scale_and_window_come_from_the_graph():
    plain, windowed = converted(lambda keys, length, q: keys >= length - 7).layers
    assert (plain.heads, plain.kv_heads, plain.key_size, plain.scale, plain.window) == (6, 2, 10, 0.7, None)
    assert windowed == plain.model_copy(update={"window": 7})


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (lambda keys, length, q: (keys >= length - 7) | (keys < 2), "hides other keys"),  # sinks
        (lambda keys, length, q: keys // 32 == (length - 1) // 32, "hides other keys"),  # chunks
        (lambda keys, length, q: -(length - keys).log(), "from a straight line"),
        (lambda keys, length, q: q[..., :1] * keys, "depends on the tokens"),
    ],
)
def test_a_mask_that_is_not_understood_is_refused_by_its_node(mask, reason):
    with pytest.raises(InputError, match=rf"^the node \w+ .*{reason}"):
        converted(mask)


@pytest.mark.parametrize("row", ["falcon", "starcoder2", "mpt"])
def test_dead_inputs_go_and_positions_come(row):
    model, text = new_model(row), random_tokens(30, 0)
    paged = to_paged_attention(trace_step(model, with_positions=False), 32)
    assert {(layer.kv_heads, layer.window, bool(layer.slopes)) for layer in paged.layers} == {ROWS[row][2]}
    graph, pools = paged.module.graph, paged.pools(12, 4)
    assert [node.name for node in graph.find_nodes(op="placeholder")][:-4] == TABLES
    assert len(graph.find_nodes(op="call_function", target=PAGED_ATTENTION)) == 2
    table, rows = torch.tensor([[9, 2, 11, 0, 5, 3, 7, 1]]), []
    for start, stop in ((0, 17), (17, 30)):
        given = torch.tensor([text[start:stop]]).T, torch.arange(start, stop)[:, None]
        rows.append(paged.module(*given, table, torch.tensor([start]), torch.tensor([0, stop - start]), *pools)[:, 0])
    assert (torch.cat(rows) - model(torch.tensor([text])).logits[0]).abs().max() < 1e-4
