"""Reads the agent and the idempotency key of a request."""

from fastapi import HTTPException, Request

from edge_agent.agent import Agent
from edge_agent.intake import MAX_KEY_LENGTH
from edge_agent.storage.receipt import BufferedReceipt

IDEMPOTENCY_KEY_PARAMETER = {
    "name": "Idempotency-Key",
    "in": "header",
    "required": True,
    "description": f"1 to {MAX_KEY_LENGTH} characters, unique for each sale or cash move",
    "schema": {"type": "string"},
}
# Declared here because, for a typed argument, FastAPI would import 1 MB of pydantic 1 to check it.
RECEIPT_ID_PARAMETER = {"name": "receipt_id", "in": "path", "required": True, "schema": {"type": "string"}}


def get_agent(request: Request) -> Agent:
    agent: Agent = request.app.state.agent
    return agent


def get_key(request: Request) -> str:
    # Only HTTP whitespace: headers are decoded as Latin-1, so `strip()` would also remove UTF-8 bytes.
    return request.headers.get("idempotency-key", "").strip(" \t")


def load_receipt(request: Request) -> BufferedReceipt:
    if not (receipt := get_agent(request).buffer.find_by_id(request.path_params["receipt_id"])):
        raise HTTPException(404, "No receipt has this ID.")
    return receipt
