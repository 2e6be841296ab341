import httpx

from perdure import Principal
from perdure.server import create_app


async def test_the_page_needs_no_key_has_a_strict_policy_and_serves_only_its_own_files(client):
    def connect(**options):
        transport = httpx.ASGITransport(create_app(client, **options))
        return httpx.AsyncClient(transport=transport, base_url="http://localhost")

    async with connect(api_keys={"key": Principal()}) as keyed, connect() as local:
        for path, media_type in {"/": "text/html", "/console/vendor/marked.js": "text/javascript"}.items():
            response = await keyed.get(path)
            assert response.status_code == 200 and response.headers["content-type"].startswith(media_type)
            policy = response.headers["content-security-policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy and response.headers["x-content-type-options"] == "nosniff"
            assert (
                await keyed.get(path, headers={"If-None-Match": response.headers["etag"]})
            ).status_code == 304
            assert (await local.get(path, headers={"Host": "elsewhere.test"})).status_code == 403
        for path in ("/console/missing.js", "/console/vendor", "/console/%2e%2e/console.py"):
            assert (await local.get(path)).status_code == 404
