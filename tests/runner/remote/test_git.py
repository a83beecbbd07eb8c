import base64
import http.server
import threading

import pytest

from infra.model.job import Git
from runner import BadInput
from runner.remote.git import check_out


def test_the_token_goes_to_the_server_and_into_no_message_or_file(monkeypatch, tmp_path):
    heard = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers["Authorization"])
            self.send_error(404)

    monkeypatch.setenv("TOKEN", "s3cret-token")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(BadInput) as raised:
            check_out(Git(url=f"http://127.0.0.1:{server.server_port}/r.git", token_secret="TOKEN"))
        server.shutdown()
    assert heard == ["Basic " + base64.b64encode(b"x-access-token:s3cret-token").decode()]
    assert "s3cret" not in str(raised.value)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []
