"""Builds the five stores from the Azure SDK clients."""

from azure.cosmos.aio import DatabaseProxy
from azure.data.tables.aio import TableServiceClient
from azure.storage.blob.aio import BlobServiceClient

from adapters.azure import layout
from adapters.azure.bodies import BlobStore
from adapters.azure.chains import CosmosChainStore
from adapters.azure.container import CosmosContainer
from adapters.azure.intake import TableIntakeStore
from adapters.azure.maintenance import AzureMaintenance
from adapters.azure.partitions import PartitionRegistry
from adapters.azure.projections import CosmosProjectionStore
from adapters.azure.records import TableKeyValueStore
from adapters.azure.streams import CosmosEventStore
from adapters.azure.table import Table
from handlers.ports import Store
from projections.document_kind import DocumentKinds


def create_azure_store(
    tables: TableServiceClient, blobs: BlobServiceClient, database: DatabaseProxy, kinds: DocumentKinds
) -> Store:
    blob_store = BlobStore(blobs.get_container_client(layout.BLOB_CONTAINER))
    intake, records_table = (Table(tables.get_table_client(name), blob_store) for name in layout.TABLES)
    streams, chains, projections = (
        CosmosContainer(database.get_container_client(container["id"]), blob_store)
        for container in layout.CONTAINERS
    )
    records = TableKeyValueStore(records_table)
    return Store(
        TableIntakeStore(intake, PartitionRegistry(records, "intake-partition")),
        CosmosEventStore(streams),
        CosmosChainStore(chains),
        CosmosProjectionStore(projections, records, streams),
        records,
        AzureMaintenance(records, blob_store),
        kinds,
    )
