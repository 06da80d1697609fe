"""From what each node answered to one result for each check, which names the nodes at fault."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from orchestrator.doctor.checks import Result
from orchestrator.text import count

_MOST_NODES, _MOST_DETAILS = 8, 4


def named(nodes: Sequence[str]) -> str:
    rest = f" and {len(nodes) - _MOST_NODES} more" if len(nodes) > _MOST_NODES else ""
    return ", ".join(nodes[:_MOST_NODES]) + rest


def merged(name: str, by_node: Mapping[str, Result]) -> Result:
    """Any failure fails it. Where it passed on some nodes, it says which were left out."""
    nodes = {status: defaultdict[str, list[str]](list) for status in ("failed", "passed", "skipped")}
    for node, result in by_node.items():
        nodes[result.status][result.detail].append(node)

    def listed(status: str, lead: str) -> list[str]:
        groups = list(nodes[status].items())
        rest = [node for _, group in groups[_MOST_DETAILS:] for node in group]
        shown = [f"{lead} {named(group)}: {detail}" for detail, group in groups[:_MOST_DETAILS]]
        return [*shown, f"It also {status} on {named(rest)}."] if rest else shown

    if nodes["failed"]:
        return Result(name, "failed", " ".join(listed("failed", "On")))
    if not nodes["passed"]:
        is_alike = len(nodes["skipped"]) == 1
        return Result(name, "skipped", " ".join(nodes["skipped"] if is_alike else listed("skipped", "On")))
    (detail, (first, *_)), *others = nodes["passed"].items()
    passed = f"On {count(sum(map(len, nodes['passed'].values())), 'node')}{f', such as {first}' if others else ''}"
    return Result(name, "passed", " ".join([f"{passed}: {detail}", *listed("skipped", "Not on")]))


def like(reference: str, by_node: Mapping[str, Result], remedy: str) -> dict[str, Result]:
    """Fails the nodes that passed with another answer than the node `reference` did."""
    wanted = by_node.get(reference)
    unlike = {
        node: one._replace(status="failed", detail=f"{one.detail} But on {reference}: {wanted.detail} {remedy}")
        for node, one in by_node.items()
        if wanted and one.status == wanted.status == "passed" and one.detail != wanted.detail
    }
    return {**by_node, **unlike}


def same_versions(own: Mapping[str, str], by_node: Mapping[str, Mapping[str, str]]) -> Result:
    def compared(found: Mapping[str, str]) -> Result:
        unlike = [f"{name} is {found.get(name)}, not {one}" for name, one in own.items() if found.get(name) != one]
        if unlike:
            remedy = "Use one image on every node, or install the same checkout with constraints.txt."
            return Result("", "failed", f"{'; '.join(unlike)} as for this command. {remedy}")
        return Result("", "passed", f"{', '.join(f'{name} {one}' for name, one in own.items())}.")

    return merged("same_versions", {node: compared(found) for node, found in by_node.items()})
