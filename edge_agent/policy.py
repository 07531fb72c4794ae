"""The edge agent's timeouts, intervals and retry limits."""

from pydantic import Field, PositiveFloat, PositiveInt

from domain.workflow.policy import RetryPolicy


class EdgePolicy(RetryPolicy):
    wait_seconds: float = Field(9.5, gt=0, le=10)
    """The longest that a POS waits for a signature. The default is just under a POS's usual timeout."""
    watch_seconds: PositiveFloat = 5
    """How often the agent reads the register's status."""
    sync_seconds: PositiveFloat = 1
    """How often it uploads."""
    heartbeat_seconds: PositiveFloat = 30
    """How often it reports its health to the cloud."""
    cloud_timeout_seconds: PositiveFloat = 10
    """The timeout of each call to the cloud."""
    backoff_first_seconds: PositiveFloat = 1
    backoff_max_seconds: PositiveFloat = 60
    max_attempts: PositiveInt = 20
    """Failed uploads of one receipt before it becomes a dead letter. An outage spends none."""
    breaker_failures: PositiveInt = 5
    """Consecutive failed calls to the cloud that open the circuit breaker."""
    breaker_open_seconds: PositiveFloat = 30
    """How long the circuit breaker stays open. Two successes then close it."""
    keep_days: PositiveInt = 30
    """How long a finished receipt keeps its lines and events after the cloud has it. Its key, ID and
    `fiscal_doc` are never pruned. The shop's clock and the cloud's must both show that age.
    """
