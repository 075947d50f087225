"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
from contextlib import contextmanager
from urllib.parse import unquote

import huggingface_hub.constants
import huggingface_hub.hf_api
import pytest

from tests.support.servers import Handler, http_server

COMMIT = "a" * 40


class Hub(Handler):
    """Enough of the hub's API to serve `server.folder` as test/model, and to refuse other names."""

    def do_GET(self):
        path, folder = unquote(self.path.partition("?")[0]), self.server.folder
        files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
        sizes = {name: file.stat().st_size for name, file in files.items()} | self.server.sizes
        self.server.seen.append(path)
        if self.server.down:
            self.reply(400)
        elif "/test/gated/resolve/" in path:
            self.reply(401, X_Error_Code="GatedRepo")
        elif "/test/model" not in path and "/test/gated" not in path:
            self.reply(404, X_Error_Code="RepoNotFound")
        elif path.endswith("/revision/absent"):
            self.reply(404, X_Error_Code="RevisionNotFound")
        elif self.server.is_mirror and path.endswith(f"/revision/{COMMIT}"):
            self.reply(404)
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": size, "oid": name} for name, size in sizes.items()]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            commit = COMMIT if path.endswith(COMMIT) else self.server.head
            info = {"id": "test/model", "sha": commit, "siblings": siblings, **self.server.info}
            self.reply(200, json.dumps(info).encode())
        else:
            commit, _, name = path.partition("/resolve/")[2].partition("/")
            data = files[name].read_bytes()
            is_large = path.endswith((".bin", ".safetensors", ".gguf"))
            tag = hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0" % len(data) + data)
            self.reply(200, data, ETag=tag.hexdigest(), X_Repo_Commit=commit, **self.server.extra)

    do_HEAD = do_GET


@contextmanager
def mock_hub(folder, scratch):
    """This process uses it at once, and a child given its `variables`. `sizes` and `info` alter what it reports."""
    with http_server(Hub) as server, pytest.MonkeyPatch.context() as patch:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        server.folder, server.extra, server.sizes, server.info, server.down = folder, {}, {}, {}, False
        server.head, server.is_mirror = COMMIT, False  # a mirror lists a model by its branch alone
        server.variables = {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": scratch / "hub",
            "HF_HUB_CACHE": None,
            "HF_TOKEN": None,
            "HF_HUB_DISABLE_PROGRESS_BARS": 1,
            "VINOTAP_CACHE_DIR": scratch / "cache",
            "VINOTAP_LOG_LEVEL": "error",
        }
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(scratch / "hub/hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            patch.setattr(huggingface_hub.constants, name, value)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        yield server
