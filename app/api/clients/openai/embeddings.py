"""OpenAI's embeddings."""

from typing import Annotated, ClassVar, Literal

from pydantic import PositiveInt
from starlette.requests import Request
from starlette.responses import Response

from app.api.clients.endpoint import find
from app.api.clients.forms import CALLER_DETAILS, ClientForm, not_token_ids, parse
from app.api.clients.replies import encode_rows, reply
from workers.description import Json
from workers.hub.forms import Texts


class EmbeddingRequest(ClientForm):
    IGNORED: ClassVar = CALLER_DETAILS

    model: str
    input: Annotated[Texts, not_token_ids("In LangChain, pass check_embedding_ctx_length=False")]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    truncate: bool | None = None


async def embed(request: Request, values: Json) -> Response:
    """Embed texts, in the format of OpenAI's API."""
    form = parse(EmbeddingRequest, values)
    model = await find(request, form.model, "embeddings")
    vectors, usage = await model.embed(form.input, form.given("dimensions", "prompt_name", "truncate"))
    rows = await encode_rows(vectors, in_base64=form.encoding_format == "base64")
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    tokens = {"prompt_tokens": usage.tokens, "total_tokens": usage.tokens}
    return reply({"object": "list", "data": data, "model": form.model, "usage": tokens}, usage.cut_headers)
