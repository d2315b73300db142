"""Ranks that share a machine get each other's tensors, however unevenly they go."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from quantgate.core import distributed

ROUNDS = 200


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_each_rank_gathers_this_rounds_tensors_and_no_other_rounds(tmp_path, monkeypatch, ranks):
    # So that the longer tensors go in several pieces.
    monkeypatch.setattr(distributed, "SLOT_BYTES", 64)
    generator = torch.Generator().manual_seed(ranks)
    sent = [torch.randn(ranks, 1 + turn % 70, generator=generator).half() for turn in range(ROUNDS)]

    def run(rank):
        all_gather, chance, gathered = distributed.SharedMemoryAllGather(tmp_path, rank, ranks), random.Random(rank), []
        for tensors in sent:
            time.sleep(chance.choices([0, 0.001, 2 * distributed.SECONDS_AWAKE], [20, 5, 1])[0])
            gathered.append(torch.stack(all_gather(tensors[rank])))
        return gathered

    with ThreadPoolExecutor(ranks) as pool:
        for gathered in pool.map(run, range(ranks)):
            assert all(map(torch.equal, gathered, sent)) and len(gathered) == ROUNDS
