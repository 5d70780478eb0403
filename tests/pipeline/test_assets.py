import http.server
import io
import json
import threading

import numpy as np
import pytest

import polytape as pt
from polytape_pipeline import Asset, AssetError, AssetManager, Pipeline, StageBuilder, load_network
from tests.pipeline import support
from tests.pipeline.support import X, as_lists, memory_limit, record_events


def event_log(manager):
    events = []
    manager.on("*", lambda event: events.append(f"{event.kind} {event.asset}"))
    return events


def document(*assets):
    return support.network(support.pipeline(id="a"), support.pipeline(id="b"), assets=list(assets))


def asset(name, required=True, **source):
    return {"name": name, "source": source, "required": required}


@pytest.fixture
def server():
    """Serve on the loopback address. `/away` redirects to this server under another name."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            places = {
                "/moved": "/data",
                "/away": f"http://localhost:{self.server.server_port}/data",
            }
            served = {"/data": None, "/whole": 6, "/cut": 2**31, "/vast": 2**60}
            status = 200 if self.path in served else 302 if self.path in places else 404
            self.send_response(204 if self.path == "/empty" else status)
            if served.get(self.path):
                self.send_header("Content-Length", served[self.path])
            self.send_header("Location", places.get(self.path, ""))
            self.end_headers()
            self.wfile.write(b"served" * (self.path in served))

        def log_message(self, *arguments):
            pass

    requests = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as opened:
        (thread := threading.Thread(target=opened.serve_forever, args=[0.01])).start()
        yield f"http://127.0.0.1:{opened.server_port}", requests
        opened.shutdown()
        thread.join()


def test_reference_counts_caching_and_lru_eviction():
    events = event_log(manager := AssetManager(limit=8))
    first, second = (manager.load(Asset("brief", b"12", cache=False)) for _ in range(2))
    first.close(), first.close()
    assert manager.holders("brief") == 1
    second.close()
    manager.load(Asset("a", b"123"), Asset("b", "é1")).close()
    assert manager.text("a") == "123" and manager.nbytes == 6
    with manager.load(Asset("c", b"123"), Asset("tensor", pt.ones(100))):
        manager.limit = 1
        assert manager.names() == ["c", "tensor"]
    assert events == [
        *("loaded brief", "evicted brief", "loaded a", "loaded b", "released a", "released b"),
        *("loaded c", "evicted b", "loaded tensor", "evicted a", "released c", "evicted c"),
        "released tensor",
    ]
    manager.limit = 0
    manager.load(Asset("large", bytes(100))).close()
    assert "large" in manager


def test_per_call_assets():
    manager = AssetManager()
    held, token = manager.load(Asset("held", b"")), manager.per_call({"info": '{"n": 7}'})
    with pytest.raises(AssetError, match="'held' is held"):
        manager.per_call({"new": b"", "held": b""})
    assert manager.config("info") == {"n": 7} and "new" not in manager
    manager.remove("info"), held.close()
    with manager.per_call({"info": "second", "held": "replaced"}, promote=True):
        token.close()
    manager.per_call({"brief": b""}).close()
    assert [manager.text(name) for name in manager.names()] == ["second", "replaced"]


def test_a_network_loads_preload_assets_at_the_start_and_shares_them(reference, tmp_path):
    (tmp_path / "wéights.bin").write_bytes(X.tobytes())
    assets = [
        asset("text", text="héllo"),
        asset("list", bytes=[1, 255]),
        asset("base64", type="embedded", bytes="AQID"),
        asset("config", data='{"gain": 3}'),
        asset("hinted", data="AQID") | {"type_hint": "LUT", "cache": False},
        asset("file", type="file", path="wéights.bin"),
        asset("given", type="preloaded"),
        asset("lazy", text="later") | {"strategy": "lazy"},
        asset("missing", False, type="file", path="nothing"),
        asset("generated", False, type="generated"),
        asset("malformed", False, bytes=[256]),
    ]
    (tmp_path / "n.json").write_text(json.dumps(document(*assets)))
    with load_network(tmp_path / "n.json") as network:
        manager = network.assets
        manager.load(Asset("given", b"mine")).close()
        events = event_log(manager)
        network.pipelines["a"].run_once(X)
        assert not events
        network.start()
        assert [manager.bytes(x) for x in ("text", "list", "base64", "hinted")] == [
            *("héllo".encode(), b"\1\xff", b"\1\2\3", b"\1\2\3")
        ]
        assert manager.config("config") == {"gain": 3} and manager.holders("given") == 2
        assert manager.tensor("file", shape=(2, 2)).tolist() == [[1, 2], [3, 4]]
        assert events.count("loaded file") == 1 and {x for x in events if "failed" in x} == {
            *("failed missing", "failed generated", "failed malformed")
        }
        with pytest.raises(KeyError, match="start its pipeline, or load it"):
            manager.text("lazy")
        with manager.load("lazy"):
            assert manager.text("lazy") == "later"
        for read, message in [
            (manager.config, "not valid JSON"),
            (manager.text, "not UTF-8 text"),
            (manager.tensor, "not a whole number of float32"),
        ]:
            with pytest.raises(AssetError, match=message):
                read("list")
    assert set(manager.names()) == {"text", "list", "base64", "config", "file", "given"}
    assert "evicted hinted" in events and "released file" in events


def test_a_required_asset_that_fails_releases_the_others(reference):
    network = load_network(document(asset("good", text="a"), asset("bad", type="preloaded")))
    events = record_events(pipeline := network.pipelines["a"])
    with pytest.raises(AssetError, match="'bad' failed to load"):
        pipeline.start()
    assert [x.kind for x in events] == ["pipeline_error"]
    assert not pipeline.running and network.assets.holders("good") == 0


@pytest.mark.parametrize("path", ["../secret", "link", "{root}/secret"])
def test_a_networks_files_stay_in_its_folder_unless_more_is_allowed(tmp_path, path):
    (folder := tmp_path / "network").mkdir()
    (tmp_path / "secret").write_text("hidden")
    (folder / "link").symlink_to(tmp_path / "secret")
    given = document(asset("a", type="file", path=path.format(root=tmp_path)))
    (folder / "n.json").write_text(json.dumps(given))
    with pytest.raises(AssetError, match="outside the network's folder"):
        load_network(folder / "n.json").assets.load("a")
    (manager := load_network(folder / "n.json", allow_folders=tmp_path).assets).load("a")
    assert manager.text("a") == "hidden"


def test_a_networks_urls_are_refused_unless_their_host_is_allowed(server, tmp_path):
    address, requests = server
    paths = ("data", "moved", "away", "empty", "gone")
    assets = [asset(path, type="url", url=f"{address}/{path}") for path in paths]
    given = document(*assets, asset("file", type="url", url=tmp_path.as_uri()))
    with pytest.raises(AssetError, match="allow_hosts"):
        load_network(given).assets.load("data")
    assert not requests
    manager = load_network(given, allow_hosts="127.0.0.1").assets
    manager.load("data", "moved", Asset("own", url=f"{address}/data"))
    assert {manager.text(name) for name in manager.names()} == {"served"}
    for name, message in [
        ("away", "'localhost'"),
        ("empty", "204"),
        ("gone", "404"),
        ("file", "not an http"),
    ]:
        with pytest.raises(AssetError, match=message):
            manager.load(name)
    assert requests.count("/data") == 3


def test_an_asset_can_be_a_port(engine):
    builder = StageBuilder("s").asset("table", np.int32([5, 6, 7]).tobytes())
    builder.input("table", (None,), pt.int32, asset="table")
    builder.apply(lambda x, table: pt.take(table, x))
    with Pipeline("p", [builder.build()]) as pipeline:
        with pytest.raises(KeyError, match="start its pipeline"):
            pipeline.run_once([2, 0])
        assert as_lists(pipeline.start().run_once([2, 0])) == {"output": [7, 5]}


def test_npy_assets_are_parsed_and_a_name_cannot_have_two_sources(reference, tmp_path):
    np.save(tmp_path / "a.npy", np.int16([[1, 2]]))
    stages = [StageBuilder(id).asset("a", path=tmp_path / "a.npy").build() for id in "ab"]
    with Pipeline("p", stages) as pipeline:
        with pytest.raises(ValueError, match="two different assets"):
            pipeline.add_stage(StageBuilder("c").asset("a", b"").build())
        assert pipeline.start().assets.tensor("a").tolist() == [[1, 2]]


def test_downloads_are_complete_and_bounded_despite_a_false_content_length(server, monkeypatch):
    def loaded(path):
        (manager := AssetManager()).load(Asset("a", url=f"{server[0]}/{path}"))
        return manager.text("a")

    assert loaded("whole") == "served"
    for path, message in [("cut", "2,147,483,642 bytes early"), ("vast", "4,294,967,296 bytes")]:
        with memory_limit(), pytest.raises(AssetError, match=message):
            loaded(path)
    monkeypatch.setattr("polytape_pipeline._asset.MAX_DOWNLOAD_BYTES", 5)
    with pytest.raises(AssetError, match="more than 5 bytes"):
        loaded("data")


def test_an_npy_header_cannot_claim_more_data_than_the_file_has(reference):
    def read(data):
        (manager := AssetManager()).load(Asset("a", data))
        return manager.tensor("a")

    array = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    for version in ((1, 0), (2, 0), (3, 0)):
        np.lib.format.write_array(file := io.BytesIO(), array, version)
        assert read(file.getvalue()).tolist() == array.tolist()
    data = file.getvalue()
    wrong = [data[:size] for size in (6, 9, 40, -1)]
    for old, new in [
        (b"(2, 3), }" + b" " * 9, b"(2000000000, 3), }"),
        (b"(2, 3)", b"(-1,3)"),
        (b"(2, 3)", b"((2, 3"),
        (b"'>i2'", b"'O'  "),
    ]:
        wrong.append(data.replace(old, new) + bytes(64))
    for data in wrong:
        with memory_limit(), pytest.raises(AssetError, match=r"not a valid \.npy"):
            read(data)


def test_a_symlink_loop_raises_asset_error(tmp_path):
    (tmp_path / "a").symlink_to(tmp_path / "a")
    with pytest.raises(AssetError, match="'a' failed to load"):
        AssetManager().load(Asset("a", path=tmp_path / "a"))
