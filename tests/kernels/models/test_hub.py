"""A model by its name, from a stand-in for the Hub on loopback."""

import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from warptune import InvalidInput
from warptune.kernels.models.hf_config import read_config

FILES = {
    "/some/model/resolve/main/config.json": {"model_type": "llama", "auto_map": {"AutoConfig": "own.Config"}},
    "/some/model/resolve/main/hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}},
    "/some/model/resolve/v1/config.json": {"model_type": "mistral"},
}
REFUSALS = {"/some/gated/": (403, "GatedRepo"), "/some/model/resolve/v2/": (404, "RevisionNotFound")}
REFUSALS |= {"/some/": (404, "EntryNotFound"), "/": (404, "RepoNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.add(self.path.rpartition("/")[2])
        body, status, fault = json.dumps(FILES.get(self.path)).encode(), 200, ""
        if self.path not in FILES:
            status, fault = next(each for start, each in REFUSALS.items() if self.path.startswith(start))
        self.send_response(status)
        commit = sha1(self.path.rpartition("/")[0].encode()).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": sha1(body).hexdigest(), "Content-Length": len(body)}
        for name, value in (headers | {"X-Error-Code": fault}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """The names of the files that the Hub was asked for."""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, address = set(), f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.asked
        server.shutdown()


def test_only_the_configs_are_fetched_and_they_serve_offline(asked, monkeypatch):
    online = read_config("some/model").values
    assert (online["model_type"], online["quantization_config"]) == ("llama", {"quantization": {"quant_algo": "NVFP4"}})
    assert read_config("some/model@v1").values == {"model_type": "mistral"}
    assert asked == {"config.json", "hf_quant_config.json"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_config("some/model").values == online
    with pytest.raises(InvalidInput, match="not in the Hub's cache"):
        read_config("some/other")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("some/gated", "is gated"),
        ("no/model", "there is no file no/model, and the Hub has no such model"),
        ("some/model@v2", "no revision v2"),
        ("some/gguf", "has no config.json"),
    ],
)
def test_a_refusal_has_its_cause(asked, name, message):
    with pytest.raises(InvalidInput, match=message):
        read_config(name)


def test_a_path_is_never_sent_to_the_hub(asked, tmp_path):
    (tmp_path / "some/model").mkdir(parents=True)
    (tmp_path / "some/model/config.json").write_text('{"model_type": "qwen2"}')
    assert read_config("some/model").values == {"model_type": "qwen2"}
    for path in "./mine", "some/config.json", "/some/model", "~/no such model", "a/b/c", "some":
        with pytest.raises(InvalidInput, match="there is no file"):
            read_config(path)
    assert not asked
