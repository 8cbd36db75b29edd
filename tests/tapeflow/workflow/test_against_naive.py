"""Random workflows, expanded by tapeflow and by brute force over the whole cross product."""

import itertools
import random
from dataclasses import dataclass, field

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tapeflow.errors import TapeflowError
from tests.support.workflows import Project

POINTS = {"A": ["z", "y", "x"], "B": ["1", "2"], "C": ["q", "r", "p"], "D": ["on", "off"]}
EVERY_CHOICE = [dict(zip(POINTS, branches, strict=True)) for branches in itertools.product(*POINTS.values())]


@dataclass
class Model:
    """A value is ("text", t), ("choice", point, {branch: value}), or (kind, name, {point: branch or "*"})."""

    rng: random.Random
    variables: dict = field(default_factory=dict)  # "g0" is a global, "T1.p0" a param, "T1.i0" an input
    tasks: list = field(default_factory=list)

    def invent(self, is_input, depth=0):
        rng = self.rng
        targets = [("output", task) for task in self.tasks] if is_input else []
        targets += [("variable", name) for name in self.variables if not is_input and ".i" not in name]
        if depth < 3 and rng.random() < 0.6 - depth * 0.2:
            point = rng.choice(list(POINTS))
            return "choice", point, {branch: self.invent(is_input, depth + 1) for branch in POINTS[point]}
        if not targets or rng.random() < 0.2 + depth * 0.15:
            return "text", f"/t{rng.randrange(1000)}"
        target = rng.choice(targets)
        grafted = [point for point in sorted(self.points((*target, {}))) if rng.random() < 0.3]
        return *target, {point: rng.choice(["*", "*", *POINTS[point]]) for point in grafted}

    def header(self, task):
        return {name.partition(".")[2]: value for name, value in self.variables.items() if name.startswith(f"{task}.")}

    def within(self, value):
        if value[0] in ("text", "choice"):
            return value[2].values() if value[0] == "choice" else []
        return self.header(value[1]).values() if value[0] == "output" else [self.variables[value[1]]]

    def points(self, value):
        inner = {point for one in self.within(value) for point in self.points(one)}
        return inner | {value[1]} if value[0] == "choice" else inner - set(value[-1]) if inner else inner

    def write(self, value):
        if value[0] == "text":
            return value[1]
        if value[0] == "choice":
            return f"({value[1]}: {' '.join(f'{branch}={self.write(one)}' for branch, one in value[2].items())})"
        name = f"out@{value[1]}" if value[0] == "output" else "@".join(reversed(value[1].split(".")))
        return f"${name}" + (f"[{','.join(map(':'.join, value[2].items()))}]" if value[2] else "")


def invent_workflow(rng):
    model = Model(rng)
    lines = [f"global {{ all_{point}=({point}: {' '.join(branches)}) }}" for point, branches in POINTS.items()]
    for name in ("g0", "g1"):
        model.variables[name] = model.invent(is_input=False)
        lines.append(f"global {{ {name}={model.write(model.variables[name])} }}")
    for task in (f"T{index}" for index in range(rng.randint(1, 4))):
        header = {
            name: model.invent(name[0] == "i") for name in rng.sample(["i0", "i1", "p0", "p1"], rng.randint(1, 3))
        }
        items = [f"{'<' if name[0] == 'i' else '::'} {name}={model.write(value)}" for name, value in header.items()]
        lines.append(f"task {task} > out {' '.join(items)} {{}}")
        model.variables |= {f"{task}.{name}": value for name, value in header.items()}
        model.tasks.append(task)
    rng.shuffle(lines)
    return model, lines


class Naive:
    """Evaluation gives the leaves and the choices that were used; the leaves are None where a graft is not met."""

    def __init__(self, model, subsets):
        self.model = model
        self.subsets = subsets
        self.nodes = {}

    def task(self, task, choices):
        used, values = {}, {}
        for name, value in sorted(self.model.header(task).items(), key=lambda item: item[0][0]):
            values[name], its = self.value(value, choices)
            used |= its
            if values[name] is None:
                return None, used
        terms = [
            f"{point[0]}~{branch}" if "*" in point else f"{point}.{branch}"
            for point, branch in sorted(used.items())
            if [branch] != POINTS.get(point, [])[:1]
        ]
        key = f"{task}/{'+'.join(terms) or 'Baseline.baseline'}"
        self.nodes[key] = values
        return [key], used

    def value(self, value, choices):
        if value[0] == "text":
            return [value[1]], {}
        if value[0] == "choice":
            leaves, used = self.value(value[2][choices[value[1]]], choices)
            return leaves, used | {value[1]: choices[value[1]]}
        kind, name, graft = value
        stars = [point for point in graft if graft[point] == "*"]
        ranges = [self.subsets.get(point, POINTS[point]) if point in stars else [graft[point]] for point in graft]
        gathered, used = (
            {},
            {f"{point}:*": "~".join(sorted(self.subsets[point])) for point in {*stars} & {*self.subsets}},
        )
        for branches in itertools.product(*ranges):
            inner = choices | dict(zip(graft, branches, strict=True))
            leaves, its = self.task(name, inner) if kind == "output" else self.value(self.model.variables[name], inner)
            used |= {point: branch for point, branch in its.items() if point not in graft}
            if leaves and all(point in its or point in stars for point in graft):
                gathered.setdefault(frozenset(its.items()), leaves)
        return [leaf for leaves in gathered.values() for leaf in leaves] or None, used

    def reach(self, task, is_allowed):
        pending = [
            keys[0] for keys, used in (self.task(task, one) for one in EVERY_CHOICE) if keys and is_allowed(used)
        ]
        found = {}
        for key in pending:
            if key not in found:
                found[key] = self.nodes[key]
                pending += [leaf for leaves in found[key].values() for leaf in leaves if leaf in self.nodes]
        return found


def by_plan(model, rng, plan_globs):
    """The text of a plan, and what each of its lines selects."""
    lines, selections = [], []
    for _ in range(rng.randint(1, 2)):
        task = rng.choice(model.tasks)
        named = {point: [one for one in POINTS[point] if rng.random() < 0.6] for point in POINTS if rng.random() < 0.8}
        terms = " * ".join(f"({point}: {' '.join(branches[::-1]) or '*'})" for point, branches in named.items())
        lines.append(f"reach {task} {'via' if terms else ''} {terms}")
        allowed = {point: named.get(point, POINTS[point][:1]) or POINTS[point] for point in POINTS}
        naive = Naive(model, {point: branches for point, branches in named.items() if branches and plan_globs})
        selections.append(naive.reach(task, lambda used, ok=allowed: all(used.get(p, ok[p][0]) in ok[p] for p in ok)))
    return f"plan {{ {' '.join(lines)} }}", selections


def without_a_plan(model):
    free = {task: set() for task in model.tasks}

    def visit(value, named):
        if value[0] in ("output", "variable"):
            named = named | set(value[2].items())
        if value[0] == "output":
            free[value[1]] |= named
        for inner in model.within(value):
            visit(inner, named)

    for task in model.tasks:
        visit(("output", task, {}), set())

    def cost(task, used):
        return sum(
            one != POINTS[point][0] and not {(point, one), (point, "*")} & free[task] for point, one in used.items()
        )

    return [Naive(model, {}).reach(task, lambda used, task=task: cost(task, used) <= 1) for task in model.tasks]


def observed(graph):
    nodes = {}
    for node in graph.nodes:
        assert all(parent.key in nodes for parent in node.parents) and node.key not in nodes
        inputs = {name: [one.node.key if one.node else one.name for one in many] for name, many in node.inputs.items()}
        assert {parent.key for parent in node.parents} == {key for keys in inputs.values() for key in keys} & {*nodes}
        nodes[node.key] = inputs | {name: text.split() for name, text in node.params.items()}
    return nodes


@settings(max_examples=300)
@example(seed=25094, mode="plan globs")  # a graft onto a value that only sometimes globs the same branch point
@example(seed=394, mode="plan")  # one graft thins out the first line and empties the second
@given(seed=st.integers(0, 2**32), mode=st.sampled_from(["plan", "plan globs", "no plan"]))
def test_expansion_equals_brute_force(tmp_path_factory, seed, mode):
    rng = random.Random(seed)
    model, lines = invent_workflow(rng)
    plan, selections = ("", without_a_plan(model)) if mode == "no plan" else by_plan(model, rng, mode == "plan globs")
    project = Project(tmp_path_factory.mktemp("random"), "\n".join([*lines, plan]))
    try:
        graph = project.graph(settings=["tapeflow_globs=plan"] if mode == "plan globs" else [])
    except TapeflowError as refusal:
        assert "is left out" in refusal.message and not all(selections)
        return
    assert all(selections) or mode == "no plan"
    assert observed(graph) == {key: values for selection in selections for key, values in selection.items()}
