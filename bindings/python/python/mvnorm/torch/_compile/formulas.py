"""The pass: finds the norms of Dynamo's graph, decides on each, and rewrites the graph."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from mvnorm._native import Error
from mvnorm.torch._compile import policy
from mvnorm.torch._compile.builder import Builder
from mvnorm.torch._compile.report import Note, place_of
from mvnorm.torch._compile.rewrite import Rewriter, rehearse
from mvnorm.torch._compile.split import answer_questions, split_calls
from mvnorm.torch._gpus import has_kernels
from mvnorm.torch._match import Match, Matcher, calls
from mvnorm.torch._match.terms import shape_of


def use_formulas(module: fx.GraphModule, compiler: Any, *, takes_all: bool, is_exact: bool) -> list[Note]:
    """`compiler` is one of `private`'s."""
    fake_mode = compiler.fake_mode(module)
    if fake_mode is None:
        return []
    rewriter = Rewriter(may_keep_layouts=not is_exact and compiler.ends_the_program(module))
    with fake_mode, compiler.symbolic_operators():
        return list(_rewrite(module, compiler, takes_all, rewriter))


def _rewrite(module: fx.GraphModule, compiler: Any, takes_all: bool, rewriter: Rewriter) -> Iterator[Note]:
    graph = module.graph
    if gradient := next((node for node in graph.nodes if node.target is torch.autograd.grad), None):
        yield Note(False, place_of(gradient), "takes gradients inside the graph, which may be of a formula's values")
        return
    restore = _restorer(graph)
    try:
        answer_questions(graph)
        with split_calls(graph, may_draw=not compiler.draws_as_eager):
            notes, taken = _decide(graph, compiler, takes_all)
            rewriter.replace(taken)
        graph.lint()
    except Exception as error:  # Inductor alone is still right.
        warnings.warn(f"mvnorm's backend leaves a graph to Inductor, having failed on it: {error!r}", stacklevel=1)
        notes = []
        restore()
    yield from notes
    module.recompile()

    with calls.following_autocast() as follow:
        for node in graph.nodes:
            follow(node)
            if calls.name_of(node) == "tag_activation_checkpoint":
                body = module.get_submodule(node.args[0].target)
                yield from _rewrite(body, compiler, takes_all, Rewriter(may_keep_layouts=False))


def _restorer(graph: fx.Graph) -> Callable[[], None]:
    """Gives a function that puts the graph's calls back as they are now. Its inputs stay, since Dynamo marks them."""
    backup, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    backup.output(backup.graph_copy(graph, copies))

    def restore() -> None:
        inputs = graph.find_nodes(op="placeholder")
        others = [node for node in graph.nodes if node.op != "placeholder"]
        for node in others:
            node.args, node.kwargs = (), {}
        for node in others:
            graph.erase_node(node)
        graph.output(graph.graph_copy(backup, {copies[node]: node for node in inputs}))

    return restore


def _decide(graph: fx.Graph, compiler: Any, takes_all: bool) -> tuple[list[Note], list[tuple[Match, fx.Node]]]:
    matcher, notes, taken = Matcher(graph, rounds_all=compiler.rounds_as_eager), [], []
    for found in matcher:
        if isinstance(found, Match):
            objection = None if takes_all else policy.objection(found, compiler.has_cuda_graphs)
            reason = compiler.obstacle or objection or _refusal(found)
            if reason is None:
                taken.append((found, matcher.take(found)))
            notes.append(Note(reason is None, place_of(found.node), reason or found.text))
        else:
            notes.append(Note(False, place_of(found.node), found.reason))
    return notes, taken


def _refusal(match: Match) -> str | None:
    """What no option overrules."""
    ports = [*match.inputs.values(), *match.results]
    device = calls.example(match.lead.node).device
    if device.type != "cpu" and not (device.type == "cuda" and has_kernels(device.index)):
        return f"is on {device}, for which mvn has no kernels"
    if "f8e" in match.text and device.type == "cuda" and not _converts_to_fp8(device):
        return "casts to fp8, which its GPU cannot do"
    sizes = [size for port in ports for size in (*port.pieces, *shape_of(calls.example(port.node)))]
    if not Builder(match.node).can_compute(*sizes):
        return "has a size that depends on data"
    if has_free_unbacked_symbols([*map(calls.example, match.scalars.values())]):
        return "has a number that depends on data"
    try:
        rehearse(match)
    except Error as error:
        return f"is no formula that mvn takes: {error}"
    return None


def _converts_to_fp8(device: torch.device) -> bool:
    return device.index >= torch.cuda.device_count() or torch.cuda.get_device_capability(device) >= (8, 9)
