"""The harness runs and reports. No speed is judged, and the peers that need their own environment are left out."""

import math
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.benchmarks import chart, distance, race, report, speeds
from tests.benchmarks.contenders import Gateway, Grpc, Peer
from tests.benchmarks.race import LLAMA_CPP, OURS
from tests.support.models import TEXT_MODEL
from tests.support.servers import Server


def test_races_are_saved_and_drawn(tiny_export, tmp_path):
    with Server(tiny_export) as server, Peer("optimum", tiny_export) as optimum:
        by_grpc = Grpc(server)
        stand_in = SimpleNamespace(run=lambda *work, draft=False: by_grpc.run(*work))
        servers = {name: Gateway(server) for name in ("plain", "drafting", "on_openvino")}
        peers = {LLAMA_CPP: stand_in, "optimum-intel": optimum}
        field = SimpleNamespace(
            model=TEXT_MODEL, heading="tiny", llama_cpp=stand_in, peers=peers, weight_bytes=1e6, **servers
        )
        speeds.one_stream(field, 2, new_tokens=4)
        speeds.chat(field, 1)
        speeds.misses(field, 1)
        speeds.prompt(field, 1)
        speeds.many_streams(field, 1, 16)
        assert "on CPU" in field.plain.instructions
    assert not chart.can_draw(report.save(tmp_path / "results.json"), ["tiny"])
    distance.show_distances("tiny", {OURS: (1e6, 0.1, 1.01), LLAMA_CPP: (2e6, 0.25, 1.02)})

    sections = report.save(tmp_path / "results.json")
    rows = sections["tiny: one stream, no speculation"]
    assert len(rows["vinotap / the faster peer"]["runs"]) == len(rows["vinotap's share of it"]["runs"]) == 2
    assert chart.can_draw(sections, ["tiny"])
    text = "".join(ElementTree.fromstring(chart.draw(sections, ["tiny"])).itertext())
    assert "llama.cpp: 2 MB, KL divergence from float32 0.25" in text
    assert "llama.cpp with the draft" in text


def test_ratios_pair_the_rounds_of_the_peer_with_the_higher_median(tmp_path):
    report.section("ratios")
    race.compare({OURS: [10, 20, 30], "erratic": [100, 1, 1], "steady": [5, 5, 5]}, OURS, ["erratic", "steady"])
    assert report.save(tmp_path / "results.json")["ratios"]["vinotap / the faster peer"]["runs"] == [2, 4, 6]


def test_distances_match_a_case_worked_by_hand():
    # The first row predicts the second token. The last predicts nothing, and a constant added to a row changes nothing.
    reference, found = np.log([[[0.5, 0.5], [0.9, 0.1]]]), np.log([[[0.8, 0.2], [0.1, 0.9]]]) + 3
    divergence = 0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(0.5 / 0.2)
    assert distance.distances(reference, found, [[0, 1]]) == pytest.approx((divergence, 0.5 / 0.2))
