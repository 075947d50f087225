"""The harness runs and reports. No figure is judged, and the peers that need their own environment are left out."""

from xml.etree import ElementTree

from tests.benchmarks import chart, race, report
from tests.benchmarks.contenders import Gateway, Grpc, Peer
from tests.support.servers import Server


def test_a_race_is_saved_and_drawn(tiny_export, tmp_path):
    with Server(tiny_export) as server, Peer("optimum", tiny_export) as optimum:
        contenders = {race.OURS: Gateway(server), "vinotap, gRPC": Grpc(server), **dict.fromkeys(race.PEERS, optimum)}
        race.race("tiny", contenders, lambda _: race.streams(2, 8, 8), rounds=2)
    sections = report.save(tmp_path / "results.json")
    assert len(sections["tiny"]["against optimum-intel"]["runs"]) == 2
    assert "tiny (tokens/s)" in "".join(ElementTree.fromstring(chart.draw(sections)).itertext())
