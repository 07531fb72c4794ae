"""Declares the Azure Functions app. It contains only trigger bindings."""

import azure.functions as func

from domain.workflow.decisions import Step
from fiscalflow.runtime.functions import FunctionWorker

worker = FunctionWorker()

# Callers authenticate with a fiscalflow API key, so no function key is required.
app = func.AsgiFunctionApp(worker.handle_request, func.AuthLevel.ANONYMOUS, function_name="Api")


@app.function_name("Discovery")
@app.timer_trigger("timer", "%FISCALFLOW_DISCOVERY_SCHEDULE%", use_monitor=False)
async def discover_documents(timer: func.TimerRequest) -> None:
    await worker.run_discovery()


@app.function_name(Step.PREPARE.value)
@app.event_grid_trigger("event")
async def prepare_submission(event: func.CloudEvent) -> None:
    await worker.handle_event(event)


@app.function_name(Step.SUBMIT.value)
@app.event_grid_trigger("event")
async def submit_job(event: func.CloudEvent) -> None:
    await worker.handle_event(event)


@app.function_name(Step.POLL.value)
@app.event_grid_trigger("event")
async def poll_external_job(event: func.CloudEvent) -> None:
    await worker.handle_event(event)


@app.function_name(Step.COMPLETE.value)
@app.event_grid_trigger("event")
async def complete_request(event: func.CloudEvent) -> None:
    await worker.handle_event(event)
