"""Predicts what traffic costs on hardware that need not exist, in virtual time."""

from typing import TYPE_CHECKING

from ringway import lazy

if TYPE_CHECKING:
    from ringway.simulate.flows.running import FlowsReport, load_flows, run_flows
    from ringway.simulate.parts import Flow, Link, Memory, State
    from ringway.simulate.simulation import Simulation
    from ringway.simulate.stuck import StuckError

__all__ = [
    "Flow",
    "FlowsReport",
    "Link",
    "Memory",
    "Simulation",
    "State",
    "StuckError",
    "load_flows",
    "run_flows",
]

_MODULES = {
    "Flow": "parts",
    "FlowsReport": "flows.running",
    "Link": "parts",
    "Memory": "parts",
    "Simulation": "simulation",
    "State": "parts",
    "StuckError": "stuck",
    "load_flows": "flows.running",
    "run_flows": "flows.running",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(__name__, _MODULES)
