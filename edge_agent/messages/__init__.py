"""Translates the messages that a cashier reads. Stored reasons, logs and uploads stay in English."""

from edge_agent.messages.translation import Language, translate_message

__all__ = ["Language", "translate_message"]
