"""Routes requests to the simulated authorities, which share one address.

`fiscalflow simulate` serves ZATCA, ATOL Online and First OFD on one loopback port. They follow published
specifications, ZATCA's SDK samples and users' reports, and none has been compared with the live service. This
books the next invoice and then drops the connection:

```sh
curl localhost:8090/control/zatca/faults -d '{"kind": "lose_answer"}'
curl localhost:8090/control/zatca/ledger
```

In Python, `.zatca`, `.atol` and `.ofd` each have `ledger`, `calls`, `inject`, `faults` and `clear_faults`.
There are also `ofd.receive(document)` and `clock.advance(seconds)`. Without a socket, `handle(Request(…))`
returns a `Response`, `Dropped()` or `Delayed(seconds, then)`, all from `simulators.wire`.

```python
from simulators.authorities import Authorities
from simulators.server import serve_simulator

authorities = Authorities(directory=None, seed=1)
authorities.zatca.inject("lose_answer", times=2, invoice_number="INV-1")
async with serve_simulator(authorities) as url:
    ...
bookings = authorities.zatca.ledger()
authorities.close()
```
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from email.utils import format_datetime
from pathlib import Path

from simulators import control
from simulators.aliases import accept_keyword_alias
from simulators.atol.service import AtolSimulator
from simulators.authority import Authority
from simulators.clock import Clock, get_system_time
from simulators.ofd import OfdSimulator
from simulators.store import SimulatorStore
from simulators.wire import Outcome, Request, RequestRejectedError, Response
from simulators.zatca.service import ZatcaSimulator


class Authorities:
    """The ZATCA, ATOL and OFD simulators.

    With a `directory`, all state except queued faults persists across a process kill. A `seed` makes keys,
    secrets and IDs deterministic.
    """

    @accept_keyword_alias
    def __init__(
        self,
        directory: Path | None = None,
        clock: Callable[[], datetime] = get_system_time,
        seed: int | None = None,
    ) -> None:
        self._store = SimulatorStore(directory, seed)
        with self._store.transaction():
            self.clock = Clock(clock, self._store)
            self.zatca = ZatcaSimulator(self._store, self.clock)
        self.ofd = OfdSimulator(self._store, self.clock)
        self.atol = AtolSimulator(self._store, self.clock, self.ofd)
        self._authorities_by_name: dict[str, Authority] = {
            authority.name: authority for authority in (self.zatca, self.atol, self.ofd)
        }
        self._routes = control.build_control_routes(self.clock, self._authorities_by_name.values())
        self._routes["/control/ofd/documents"] = {
            "POST": lambda request: self.ofd.receive(control.parse_body(request))
        }
        self._routes["/health"] = {"GET": lambda _: {"status": "ok", "id": self.zatca.ca.fingerprint}}

    def handle(self, request: Request) -> Outcome:
        name, _, relative_path = request.path.removeprefix("/").partition("/")
        with self._store.transaction():
            if name not in self._authorities_by_name:
                return control.dispatch_request(self._routes, request)
            try:
                outcome = self._authorities_by_name[name].handle(replace(request, path=f"/{relative_path}"))
            except RequestRejectedError as rejection:
                return rejection.response
            if isinstance(outcome, Response) and outcome.status == 404:
                # Clients read the time from this response. The HTTP server would give real time instead.
                date = format_datetime(self.clock().astimezone(UTC), usegmt=True)
                return replace(outcome, headers={**outcome.headers, "date": date})
            return outcome

    def close(self) -> None:
        self._store.close()
