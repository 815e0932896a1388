"""Fetching a tokenizer by name, from a hub that the test serves."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import huggingface_hub.hf_api
import pytest
from tokenizers import Tokenizer, models

import agnostic_data as ad
from agnostic_data.tokenizers.loading import load_tokenizer

NAME, COMMIT = "someone/tiny", "a" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        file = self.path.partition("/resolve/")[2].partition("/")[2]
        headers, status, body = {"X-Repo-Commit": COMMIT}, 200, hub.files.get(file, "").encode()
        if hub.page:
            body = hub.page
        elif "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files]).encode()
        elif "/api/" in self.path:
            body = json.dumps(
                {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
            ).encode()
        elif file in hub.failing or (file not in hub.files and hub.is_mirror):
            headers, status, body = {}, 403, b""
        elif file not in hub.files:
            headers["X-Error-Code"], status = "EntryNotFound", 404
        self.send_response(status)
        for key, value in {**headers, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer.add_special_tokens(["</s>", "<end>"])
    hub = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    hub.requests, hub.failing, hub.is_mirror, hub.page = [], set(), False, None
    hub.files = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": '{"eos_token": "<end>"}'}
    hub.files["chat_template.jinja"] = "{{ messages }}"
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    # The client reads its environment once, on import.
    constants = huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    for module in (constants, huggingface_hub.file_download):  # Before 1.0, the second has a copy.
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    assert huggingface_hub.hf_hub_url(NAME, "any").startswith(endpoint)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    yield hub
    hub.shutdown()
    hub.server_close()
    forget_connections()


def forget_connections():
    """Before 1.0, the client looks whether it is offline only when it makes a session."""
    getattr(huggingface_hub.utils, "reset_sessions", lambda: None)()


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    forget_connections()


def eos_and_template():
    tokenizer = load_tokenizer(NAME)
    return tokenizer.vocabulary.special.eos, tokenizer.chat_template(with_tools=True)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_cached_name_costs_one_request_and_loads_offline(server, monkeypatch, is_mirror):
    server.is_mirror = is_mirror
    assert eos_and_template() == (2, "{{ messages }}")
    server.requests.clear()
    assert eos_and_template() == (2, "{{ messages }}")
    go_offline(monkeypatch)
    assert eos_and_template() == (2, "{{ messages }}")
    assert len(server.requests) == 1
    assert not list(Path(huggingface_hub.constants.HF_HUB_CACHE).rglob(".no_exist"))


@pytest.mark.skipif(
    not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this client lists no snapshot's files"
)
def test_a_snapshot_knows_offline_which_files_there_are(server, monkeypatch):
    del server.files["tokenizer_config.json"]
    huggingface_hub.snapshot_download(NAME)
    go_offline(monkeypatch)
    assert eos_and_template()[1] == "{{ messages }}"


def test_the_hubs_cache_alone_loads_offline(server, monkeypatch, tmp_path):
    eos_and_template()
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "elsewhere"))
    go_offline(monkeypatch)
    assert eos_and_template() == (2, "{{ messages }}")


def test_a_mistyped_name_is_named_when_the_hub_answers_with_a_page(server):
    server.page = b"<html>"
    with pytest.raises(ad.DataError, match="byte: no such tokenizer.*Did you mean 'bytes'"):
        ad.tokenize([{"text": "a"}], "byte")
    assert len(server.requests) == 1


def test_a_snapshot_loads_offline(server, monkeypatch):
    huggingface_hub.snapshot_download(NAME)
    go_offline(monkeypatch)
    assert eos_and_template() == (2, "{{ messages }}")


def test_a_config_that_is_not_cached_is_an_error_offline(server, monkeypatch):
    huggingface_hub.hf_hub_download(NAME, "tokenizer.json")
    go_offline(monkeypatch)
    with pytest.raises(ad.DataError, match="tokenizer_config.json can't be fetched"):
        load_tokenizer(NAME)


@pytest.mark.parametrize(
    "file", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "added_tokens.json"]
)
def test_a_failed_fetch_is_an_error_and_is_not_remembered(server, file):
    server.files["added_tokens.json"] = "{}"
    server.failing = {file}
    with pytest.raises(ad.DataError, match=f"{file}: the hub has no such.*HF_TOKEN"):
        eos_and_template()
    server.failing = set()
    assert eos_and_template() == (2, "{{ messages }}")


def test_a_cache_that_another_tool_filled_loads_offline(server, monkeypatch):
    for file in server.files:
        huggingface_hub.hf_hub_download(NAME, file)
    go_offline(monkeypatch)
    assert eos_and_template() == (2, "{{ messages }}")
