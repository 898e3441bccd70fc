"""`ringway simulate serving`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import typer

from ringway.cli import options, saving
from ringway.cli.options import optional
from ringway.cli.output import print_json, refuse
from ringway.cli.progress import progress
from ringway.cli.simulate import serving_report as report
from ringway.simulate.serving import Model, read_model, read_trace, simulate
from ringway.simulate.serving.machines import DEFAULT_HOST
from ringway.simulate.serving.plot import save_plot
from ringway.simulate.serving.timeline import save_timeline
from ringway.units import parse_rate, parse_seconds, parse_size

_T = TypeVar("_T")


def serving(
    file: Annotated[
        str,
        typer.Argument(
            metavar="TRACE",
            help="Requests as CSV or JSON Lines, in Azure's or Mooncake's columns, or - for"
            " standard input.",
        ),
    ],
    time_unit: Annotated[
        str | None, optional("UNIT", "Of the trace's plain numbers: s, ms, us or ns.")
    ] = None,
    model: Annotated[
        str | None, optional("FILE", "A Hugging Face config.json, or its folder.")
    ] = None,
    layers: Annotated[int | None, optional("N", "The layers that keep a cache.")] = None,
    kv_heads: Annotated[int | None, optional("N", "Its key-value heads.")] = None,
    head_dim: Annotated[int | None, optional("N", "The size of a head.")] = None,
    latent_dim: Annotated[
        int | None, optional("N", "With latent attention, the values per token and layer.")
    ] = None,
    dtype: Annotated[str | None, optional("NAME", "The cache's: bfloat16, fp8, ...")] = None,
    prefill_machines: Annotated[int | None, optional("N", "How many machines prefill.")] = None,
    decode_machines: Annotated[int | None, optional("N", "How many machines decode.")] = None,
    prefill_rate: Annotated[float | None, optional("R", "Tokens/s of one prefill machine.")] = None,
    decode_rate: Annotated[float | None, optional("R", "Tokens/s of one decoding request.")] = None,
    decode_memory: Annotated[
        str | None, optional("SIZE", "What a decode machine has for caches: 320GiB.")
    ] = None,
    layer_by_layer: Annotated[
        bool,
        typer.Option(
            "--layer-by-layer/--whole", help="Send each layer when it is ready, or all at the end."
        ),
    ] = False,
    rate_scale: Annotated[float, optional("X", "Let requests come X times as fast.")] = 1.0,
    topology: options.TopologyOption = None,
    nodes: options.NodesOption = None,
    generation: options.GenerationOption = None,
    pcie: options.PcieOption = None,
    nvswitch: options.NvswitchOption = None,
    bandwidth: Annotated[
        str | None, optional("RATE", "In place of a topology, each machine's link: 100Gb/s.")
    ] = None,
    latency: Annotated[str | None, optional("TIME", "With --bandwidth, end to end: 10us.")] = None,
    json: options.JsonOption = False,
    plot: saving.PlotOption = None,
    trace: saving.TraceOption = None,
) -> None:
    """Serve a trace of requests with prefill and decode on separate machines.

    Each request queues for a prefill machine, and moves its KV cache to a decode machine once one
    has memory for it. What no option says is assumed, and that is printed.

    \b
    Examples:
      ringway simulate serving requests.csv
      ringway simulate serving requests.csv --bandwidth 100Gb/s --layer-by-layer
      ringway simulate serving requests.csv --model config.json --topology dgx-a100 --nodes 8
    """
    saving.check_outputs(plot, trace, file, topology, model, model and f"{model}/config.json")
    network, notes = None, []
    if bandwidth is not None and (topology, generation, pcie, nvswitch) != (None,) * 4:
        refuse("--bandwidth takes the place of --topology and its options; give one or the other")
    if bandwidth is None and latency is not None:
        refuse("--latency goes with --bandwidth; a topology has its own latencies")
    if nodes is not None and nodes < 2:
        refuse(f"--nodes must be 2 or more, for one to prefill and one to decode, not {nodes}")
    if bandwidth is None and (topology, generation, pcie, nvswitch) != (None,) * 4:
        network = options.load_topology(topology or DEFAULT_HOST, nodes, generation, pcie, nvswitch)
        notes = [] if topology else [f"Each machine is taken to be wired as a {DEFAULT_HOST}."]
    shape = {
        "layers": layers,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "latent_dim": latent_dim,
        "dtype": dtype,
    }
    try:
        with progress("requests") as advance:
            result = simulate(
                read_trace(file, time_unit=time_unit),
                _model(model, {name: value for name, value in shape.items() if value is not None}),
                topology=network,
                nodes=nodes,
                bandwidth=_parsed("--bandwidth", bandwidth, parse_rate),
                latency=_parsed("--latency", latency, parse_seconds),
                prefill_machines=prefill_machines,
                decode_machines=decode_machines,
                prefill_rate=prefill_rate,
                decode_rate=decode_rate,
                decode_memory=_parsed("--decode-memory", decode_memory, parse_size),
                layer_by_layer=layer_by_layer,
                rate_scale=rate_scale,
                progress=advance,
            )
    except ValueError as error:
        refuse(error)
    result = replace(result, assumptions=(*notes, *result.assumptions))
    if json:
        print_json(report.document(result))
    else:
        report.show(result)
    report.warn(result)
    if plot:
        with saving.writing(plot):
            save_plot(result, plot, report.headline(result))
    if trace:
        with saving.writing(trace):
            save_timeline(result, trace)


def _parsed(option: str, text: str | None, parse: Callable[[str], _T]) -> _T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise ValueError(f"{option}: {error}") from None


def _model(path: str | None, shape: dict[str, Any]) -> Model | None:
    if path is not None:
        return read_model(path, **shape)
    if not shape:
        return None
    heads = {} if "latent_dim" in shape else {"kv_heads": "--kv-heads", "head_dim": "--head-dim"}
    left = [
        f"{option} is taken to be {getattr(Model, name)}, as in Llama 3 70B."
        for name, option in {"layers": "--layers", **heads, "dtype": "--dtype"}.items()
        if name not in shape
    ]
    return Model(**shape, assumptions=tuple(left))
