"""`hub.load`, from a folder and from a server on loopback that stands for GitHub."""

import http.server
import io
import json
import threading
import zipfile

import pytest
import torch

from numtorch import _hub_repositories, hub

HUBCONF = '''
dependencies = ["json"]
def _hidden(): pass
def scaled(x, by=2):
    """Multiplies."""
    return x * by
'''


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


@pytest.fixture
def pages(tmp_path, monkeypatch):
    served = {"/own/net/zipball/master": zipped({"own-net-1a/hubconf.py": HUBCONF})}
    served["/repos/own/net/branches?per_page=100&page=1"] = b'[{"name": "master", "commit": {"sha": "1a"}}]'

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = served.get(self.path, json.dumps([]).encode() if self.path.startswith("/repos") else None)
            self.send_response(404 if body is None else 200)
            self.end_headers()
            self.wfile.write(body or b"")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in "SITE", "API":
            monkeypatch.setattr(_hub_repositories, name, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(hub, "_chosen_dir", str(tmp_path / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("GITHUB_TOKEN", raising=False)
        yield served
        server.shutdown()


@pytest.mark.parametrize("module", [hub, torch.hub])
def test_a_local_folder(module, tmp_path):
    (tmp_path / "hubconf.py").write_text(HUBCONF)
    assert module.load(str(tmp_path), "scaled", 3, by=5, source="local") == 15
    with pytest.raises(RuntimeError, match="Cannot find callable"):
        module.load(str(tmp_path), "other", source="local")
    (tmp_path / "hubconf.py").write_text(HUBCONF.replace("json", "no_such_package"))
    with pytest.raises(RuntimeError, match="no_such_package"):
        module.load(str(tmp_path), "scaled", source="local")


def test_trust_and_the_cache(pages, monkeypatch, tmp_path):
    answers = ["y", "n"]
    monkeypatch.setattr("builtins.input", lambda _: answers.pop())
    with pytest.raises(RuntimeError, match="Untrusted"):
        hub.list("own/net")
    assert not [*(tmp_path / "hub").iterdir()]
    assert hub.list("own/net") == ["scaled"] and (tmp_path / "hub/trusted_list").read_text() == "own_net\n"
    pages["/own/net/zipball/master"] = zipped({"top/hubconf.py": HUBCONF.replace("by=2", "by=30")})
    assert hub.help("own/net", "scaled") == "Multiplies." and hub.load("own/net:master", "scaled", 1) == 2
    assert hub.load("own/net", "scaled", 1, force_reload=True) == 30


def test_refusals_keep_the_earlier_copy(pages, tmp_path):
    assert hub.load("own/net", "scaled", 1, trust_repo=True) == 2
    with pytest.raises(ValueError, match="fork"):
        hub.load("own/net:2b", "scaled", 1)
    with pytest.raises(ValueError, match="owner/name"):
        hub.load("own/..", "scaled", 1)
    pages["/own/net/zipball/master"] = zipped({"top/hubconf.py": HUBCONF, "top/../../outside": ""})
    with pytest.raises(ValueError, match="leads out"):
        hub.load("own/net", "scaled", 1, force_reload=True)
    assert sorted(each.name for each in (tmp_path / "hub").iterdir()) == ["own_net_master", "trusted_list"]
    assert hub.load("own/net", "scaled", 1) == 2
