"""Reads a resolved sale from the JSON that the cloud and the edge buffer store."""

import msgspec

from domain.russia.resolved import ResolvedSale
from domain.workflow.document import Document

decode_sale = msgspec.json.Decoder(ResolvedSale).decode


def read_sale(document: Document) -> ResolvedSale:
    revision = document.current
    if not isinstance(revision.parsed_request, ResolvedSale):
        revision.parsed_request = decode_sale(revision.content.request)
    return revision.parsed_request
