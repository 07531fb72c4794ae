"""Builds a document's summary, in the CPU pool if that means parsing a large request."""

from domain.workflow.document import Document
from projections.document_kind import DocumentKinds
from projections.summary import Summary, build_summary
from services.cpu_pool import MAX_INLINE_LENGTH, run_cpu_bound


async def build_summary_by_size(kinds: DocumentKinds, document: Document, version: int) -> Summary:
    origin = document.origin
    is_large = len(document.current.content.request) > MAX_INLINE_LENGTH
    if is_large and kinds[origin.kind].is_request_parsed_for_summary(document):
        return await run_cpu_bound(origin.tenant, build_summary, dict(kinds), document, version)
    return build_summary(kinds, document, version)
