"""A defect in the ATOL driver, for the simulation and the soak to detect.

`python -m tests.simulation.atol_mutant ARGUMENTS` is the `fiscalflow` command with that defect.
"""

import runpy
from unittest.mock import patch

from edge_agent.register import Cause, RegisterError
from edge_agent.register.atol.signing import AtolSignTransaction


def post_new_uuid_after_silence():
    """Treat a lost response as a failure, so that the sale is posted again under a new `uuid`."""
    post_receipt = AtolSignTransaction._post_receipt

    async def drop_intent_on_silence(transaction, *arguments):
        try:
            return await post_receipt(transaction, *arguments)
        except RegisterError as error:
            if error.cause is Cause.LINK:
                transaction._pending_intent = None
            raise

    return patch.object(AtolSignTransaction, "_post_receipt", drop_intent_on_silence)


if __name__ == "__main__":
    with post_new_uuid_after_silence():
        runpy.run_module("fiscalflow", run_name="__main__")
