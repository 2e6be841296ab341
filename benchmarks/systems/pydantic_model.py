"""The scripted model as Pydantic AI sees it, on Temporal and on DBOS."""

from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import UsageLimits

from benchmarks.systems import shared

model = OpenAIChatModel(
    shared.MODEL, provider=OpenAIProvider(base_url=shared.MODEL_URL, api_key=shared.API_KEY)
)
LIMITS = UsageLimits(request_limit=1000)
