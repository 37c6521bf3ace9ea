"""The guards of the editor's server."""

import json
import urllib.error
import urllib.request

import pytest


@pytest.fixture
def server(open_editor, start_server):
    return start_server(open_editor())


def open_url(request):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


def test_server_binds_to_loopback_and_requires_the_url_prefix(server):
    assert server.server_address[0] == "127.0.0.1"
    with open_url(server.url + "photo/0") as response:
        assert response.read(4) == b"\x89PNG"
        assert "default-src 'self'" in response.headers["Content-Security-Policy"]
    with pytest.raises(urllib.error.HTTPError, match="404") as error_info:
        open_url(f"http://127.0.0.1:{server.server_port}/photo/0")
    error_info.value.close()


@pytest.mark.parametrize(
    ("action", "body", "message"),
    [
        ("delete_feature", {}, "feature_id is missing"),
        ("get_state", {"view": {"tool": "Hammer"}}, "the name of a tool"),
        ("get_state", ["Width"], "not a JSON object"),
        ("save_plan", {"arguments": {"path": "a"}}, "path is not a known key"),
        ("preview_click", {"view": {}, "click": {"x": 1e10, "y": 0}}, "x is 1"),
    ],
)
def test_invalid_arguments_get_status_400_with_the_cause(server, action, body, message):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(server.url + action, json.dumps(body).encode(), headers)
    with pytest.raises(urllib.error.HTTPError, match="400") as error_info:
        open_url(request)
    with error_info.value as response:
        assert message in response.read().decode()
