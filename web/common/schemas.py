"""The OpenAPI responses and headers that the routes share."""

from typing import Any

from msgspec import Struct
from pydantic import BaseModel, Field

from web.common.response_models import derive_model

OpenApiResponses = dict[int | str, dict[str, Any]]


class Refusal(BaseModel):
    detail: str


class FieldProblem(BaseModel):
    loc: list[str | int] = Field(description="The field's path, after `body` or `query`")
    msg: str
    type: str


class WrongShape(BaseModel):
    detail: list[FieldProblem]


ERROR_RESPONSES: OpenApiResponses = {
    422: {"model": WrongShape, "description": "The request does not match the schema. Nothing is stored"},
    "4XX": {"model": Refusal, "description": "Refused, for the reason in `detail`"},
    "5XX": {"model": Refusal, "description": "It is safe to send the same request again"},
}

PREFER_HEADER = {
    "name": "Prefer",
    "in": "header",
    "description": "`respond-async` returns once the document is prepared, without waiting for the authority",
    "schema": {"type": "string"},
}


def describe_response(struct_type: type[Struct]) -> OpenApiResponses:
    return {200: {"model": derive_model(struct_type)}}


def describe_result_responses(view_type: type[Struct]) -> OpenApiResponses:
    model = derive_model(view_type)
    return {
        200: {"model": model, "description": "CLEARED, REJECTED or FAILED"},
        202: {"model": model, "description": "Stored, and still PROCESSING"},
    }
