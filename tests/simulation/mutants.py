"""Defects that are patched into the product, to show that the simulation detects them."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from unittest.mock import AsyncMock, Mock, patch

from msgspec.structs import replace

from adapters.azure.chain_cache import ChainCache
from adapters.checkpoint_file import CheckpointFile
from adapters.russia.atol_route import AtolRoute
from adapters.zatca.routes import Phase2Route
from domain.workflow.decisions import Step
from edge_agent.register.errors import Cause, RegisterError
from edge_agent.register.shtrih.signing import SignTransaction
from edge_agent.storage.history import HistoryStore
from fiscalflow.runtime.wiring import KINDS
from handlers import workflow
from handlers.outputs import store_outputs
from handlers.ports import RowStatus
from handlers.stored_document import StoredDocument
from handlers.unit_of_work import UnitOfWork
from services.documents import DocumentService, build_intake_row
from services.lost_interval import LostInterval
from tests.simulation.atol_mutant import post_new_uuid_after_silence
from tests.simulation.loop import EPOCH


@dataclass(frozen=True)
class Mutant:
    apply_patch: Callable
    expected_violation: str


def _patch_method(owner, name, mutation):
    """Patch `owner.name` with `mutation`, which receives the original method as its first argument."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments: mutation(original, *arguments))


async def _rebuild_xml(submit, route, document):
    if len(document.current.unconfirmed_deliveries) > 1:
        metadata = document.current.submission.metadata

        async def reuse_entry(chain, sign):
            return sign(metadata["icv"], None)

        document = deepcopy(document)
        document.current.submission = await route.prepare_submission(document, EPOCH, reuse_entry)
    return await submit(route, document)


def _close_row_first():
    complete = workflow.STEPS[Step.COMPLETE]

    async def complete_with_early_close(uow):
        if uow.stream and uow.pending_events and (await uow.get_row()).is_open:
            await store_outputs(uow)
            await uow.write_row(RowStatus.PASS, None)
            await uow.commit()
            await store_outputs(uow)
            await uow.write_row(RowStatus.IN_PROGRESS, None)
        return await complete(uow)

    return patch.dict(workflow.STEPS, {Step.COMPLETE: complete_with_early_close})


def _drop_entry_owner(record_head, chain_cache, head):
    record_head(chain_cache, head)
    chain_cache.counters.clear()


async def _close_again(close, signing, intent):
    """Treat a timeout as a failure, so that the receipt is sent again without querying the fiscal drive."""
    try:
        return await close(signing, intent)
    except RegisterError as error:
        if error.cause is Cause.LINK:
            signing._pending_intent = None
        raise


async def _change_external_id(submit, route, document):
    if len(document.current.unconfirmed_deliveries) > 1:
        document = deepcopy(document)
        stored = document.current.submission
        external_id = stored.metadata["external_id"]
        payload = stored.payload.replace(external_id, f"{external_id}-{document.delivery_count}")
        document.current.submission = replace(stored, payload=payload)
    return await submit(route, document)


async def _acknowledge_first(create_document, documents, id, request):
    if await documents.find_document(request.tenant, id):
        return await create_document(documents, id, request)
    documents.background_tasks.start(id, create_document(documents, id, request))
    uow = UnitOfWork(
        documents.context, request.tenant, StoredDocument(KINDS, id, build_intake_row(id, request), [])
    )
    uow.row = None
    return uow


MUTANTS = {
    "rebuild-xml": Mutant(lambda: _patch_method(Phase2Route, "submit_document", _rebuild_xml), "doubled"),
    "close-row-first": Mutant(_close_row_first, "stuck"),
    "blind-link": Mutant(lambda: _patch_method(ChainCache, "add_header", _drop_entry_owner), "broken chain"),
    "close-again": Mutant(lambda: _patch_method(SignTransaction, "_close_receipt", _close_again), "doubled"),
    "new-external-id": Mutant(
        lambda: _patch_method(AtolRoute, "submit_document", _change_external_id), "doubled"
    ),
    "skip-history": Mutant(
        lambda: patch.multiple(
            HistoryStore, _import_entry=Mock(return_value=False), adopt_id_key=AsyncMock()
        ),
        "doubled",
    ),
    "skip-drive-check": Mutant(
        lambda: patch("edge_agent.workers.signing.find_sale_hold", return_value=None), "doubled"
    ),
    "new-uuid": Mutant(post_new_uuid_after_silence, "doubled"),
    "acknowledge-first": Mutant(
        lambda: _patch_method(DocumentService, "create_leased_document", _acknowledge_first), "lost"
    ),
    "skip-checkpoint": Mutant(
        lambda: patch.object(CheckpointFile, "read_positions", return_value={}), "doubled"
    ),
    "skip-lost-interval": Mutant(lambda: patch.object(LostInterval, "get_end", return_value=None), "doubled"),
}
