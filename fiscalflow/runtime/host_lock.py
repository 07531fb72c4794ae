"""The first step of a host's start, which needs none of the slow imports."""

import os
from contextlib import AbstractContextManager

from domain.errors import CommandError
from fiscalflow.runtime.descriptors import raise_descriptor_limit
from fiscalflow.runtime.directory_lock import lock_directory
from fiscalflow.runtime.settings import SQLITE_ON_AZURE_MESSAGE, Settings

LOCK_TIMEOUT_SECONDS = 1
"""The children of a killed server hold the lock for a moment longer than it does."""

_AZURE_PLATFORM_VARIABLES = ("AzureWebJobsScriptRoot", "FUNCTIONS_WORKER_RUNTIME", "WEBSITE_SITE_NAME")


def lock_host_directory(settings: Settings) -> AbstractContextManager[int]:
    """Refuse to run on Azure, raise the descriptor limit, and return the data directory's lock."""
    if variable := next(filter(os.environ.get, _AZURE_PLATFORM_VARIABLES), None):
        raise CommandError(
            f"{SQLITE_ON_AZURE_MESSAGE} {variable} shows that this is Azure. Deploy with infra/deploy.py."
        )
    raise_descriptor_limit()
    return lock_directory(settings.data, timeout_seconds=LOCK_TIMEOUT_SECONDS)
