import asyncio

import google.auth
import google.auth.credentials
import pytest
from google.auth import exceptions
from wire_kit import BLOB, adapter, collect, request, text_reply, tool_round

from perdure.adapters import vertex
from perdure.errors import ModelAuthError, ModelConnectionError


class Credentials(google.auth.credentials.Credentials):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.refreshes = fault, 0

    def refresh(self, request):
        if self.fault:
            raise self.fault
        self.refreshes += 1
        self.token = "a-fresh-token"


@pytest.fixture(autouse=True)
def no_real_search_for_credentials(monkeypatch):
    def none(**_):
        raise exceptions.DefaultCredentialsError("None found.")

    monkeypatch.setattr(google.auth, "default", none)
    for name in ("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION", "GOOGLE_VERTEX_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    yield
    vertex._find_default.cache_clear()


def on_vertex(calls=1, **settings):
    return adapter("gemini", *[text_reply("gemini")] * calls, api_key=None, vertex=True, **settings)


@pytest.mark.parametrize(
    ("location", "host"),
    [(None, "aiplatform"), ("europe-west4", "europe-west4-aiplatform"), ("eu", "aiplatform.eu.rep")],
)
async def test_default_credentials_give_the_project_and_one_token_for_many_calls(location, host, monkeypatch):
    credentials = Credentials()
    monkeypatch.setattr(google.auth, "default", lambda **_: (credentials, "mine"))
    model = on_vertex(5, location=location)
    await asyncio.gather(*(collect(model) for _ in range(5)))
    made = model.transport.requests[0]
    assert str(made.url) == (
        f"https://{host}.googleapis.com/v1beta1/projects/mine/locations/{location or 'global'}"
        "/publishers/google/models/m:streamGenerateContent?alt=sse"
    )
    assert (made.headers["authorization"], credentials.refreshes) == ("Bearer a-fresh-token", 1)


@pytest.mark.parametrize(
    ("credentials", "kind"),
    [
        (None, ModelAuthError),
        (Credentials(exceptions.RefreshError("Revoked.")), ModelAuthError),
        (Credentials(exceptions.TransportError("No route.")), ModelConnectionError),
    ],
)
async def test_trouble_with_credentials_is_a_model_error(credentials, kind):
    with pytest.raises(kind):
        await collect(on_vertex(project="p", credentials=credentials))


async def test_signatures_from_the_gemini_api_are_not_sent_to_vertex():
    body = await request(
        "gemini", await tool_round("gemini"), api_key=None, project="p", credentials=Credentials()
    )
    assert BLOB not in str(body) and "skip_thought_signature_validator" in str(body)
