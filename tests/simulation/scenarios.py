"""The workload and fault parameters of each seed. Directed scenarios make the rare recoveries likely."""

from dataclasses import dataclass, field

from simulators.register import RegisterFaultKind


@dataclass(frozen=True)
class Scenario:
    """A seed draws one value from each tuple."""

    name: str
    shop_counts: tuple = (0, 0, 0, 0, 0, 1, 1, 2)
    register_probability: float = 0.75
    shop_sale_counts: tuple = (1, 2, 3)
    edge_unit_probability: float = 0.12
    standard_invoice_probability: float = 0.5
    spread_seconds: tuple = (0.02, 5, 150)
    outage_probability: float = 0.25
    outage_hours: tuple = (20, 23.5, 25, 25, 50)
    webhook_probability: float = 0.06
    max_attempts: tuple = (1, 3, 8)
    max_upload_attempts: int = 2
    loses_cloud_store: bool = False
    wide_skew_probability: float = 0.1
    """That the clocks of the cloud's workers jump by days, and not by minutes."""
    fault_rates: dict = field(default_factory=dict)
    """Probabilities by injection point and fault, which replace those drawn from `FAULT_RATES`."""


_GENERAL = Scenario("general")
_DIRECTED = (
    Scenario(
        "register",
        shop_counts=(1,),
        register_probability=1,
        shop_sale_counts=(4,),
        edge_unit_probability=0,
        spread_seconds=(150,),
        outage_probability=0.6,
        outage_hours=(25,),
        max_upload_attempts=1,
        fault_rates={
            "command": {f"register: {fault_kind}": 0.005 for fault_kind in RegisterFaultKind},
            "signing": {"crash before the close": 0.25, "crash after the close": 0.25},
            "doubt": {"fiscal drive replaced": 0.7},
            "ofd": {"OFD lags": 0.8},
            "new sale": {"poison receipt": 0.25},
        },
    ),
    Scenario(
        "cloud register",
        shop_counts=(1,),
        register_probability=0,
        shop_sale_counts=(5,),
        edge_unit_probability=0,
        spread_seconds=(150,),
        outage_probability=0,
        max_upload_attempts=1,
        fault_rates={
            "atol": {"ATOL's register fails": 0.65, "ATOL's queue times out": 0.2, "ATOL refuses": 0.15},
            "arrivals": {"arrival records lost": 0.3},
            "new sale": {"poison receipt": 0.25, "proxy blocks a receipt": 0},
        },
    ),
    Scenario(
        "ZATCA",
        shop_counts=(0,),
        edge_unit_probability=1,
        standard_invoice_probability=1,
        outage_probability=0,
        webhook_probability=0.2,
        max_attempts=(1,),
        fault_rates={
            "before a write": {"worker stalls": 0.15},
            "new invoice": {"ZATCA rejects": 0.4},
            "zatca": {"ZATCA finds it too large": 0.2},
            "clearance": {"clearance switched off": 0.9},
        },
    ),
)
_STORE_LOSS = Scenario(
    "store loss",
    shop_counts=(0, 1),
    edge_unit_probability=0.25,
    outage_probability=0.1,
    loses_cloud_store=True,
    wide_skew_probability=0.3,
    fault_rates={"arrivals": {"arrival records lost": 0}},
)
_SCENARIO_CYCLE = (*[_GENERAL] * 4, *_DIRECTED, *[_STORE_LOSS] * 3)


def get_scenario(seed):
    return _SCENARIO_CYCLE[seed % len(_SCENARIO_CYCLE)]
