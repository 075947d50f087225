"""POST /markdown."""

from fastapi import APIRouter, Request, Response
from pydantic import Field

from vinotap_gateway.core.bodies import Body, read_body
from vinotap_gateway.core.whole import whole

router = APIRouter(include_in_schema=False)


class MarkdownBody(Body):
    text: str = Field(max_length=250_000)


@router.post("/markdown")
async def markdown(request: Request) -> Response:
    body = await read_body(request, MarkdownBody)
    html = await request.app.state.renderer.render(body.text, request.state.tenant)
    return await whole(lambda: {"html": html}, 0)
