"""Makes a package call its host between its kernels. compat/aoti.hpp has the other side.

The package says which arguments the next kernels read, so that sharded weights can come and go, and hands over each
result once it is complete. The calls go into the generated code after Inductor has scheduled it, so they change no
kernel. Without a host they do nothing.
"""

from collections import Counter
from typing import Any
from unittest import mock

import sympy

_NEEDS, _NEEDS_NOTHING, _HAS_MADE = range(3)
_CONNECTION = """
using LockstepFunction = bool (*)(void*, int, int, AtenTensorHandle, AtenTensorHandle);
static thread_local LockstepFunction lockstep_function = nullptr;
static thread_local void* lockstep_host = nullptr;

extern "C" __attribute__((visibility("default"))) void lockstep_connect(LockstepFunction function, void* host) {
    lockstep_function = function;
    lockstep_host = host;
}

__attribute__((noinline))
static void lockstep_tell(int event, int index, AtenTensorHandle result = nullptr, AtenTensorHandle memory = nullptr) {
    if (lockstep_function && lockstep_function(lockstep_host, event, index, result, memory))
        throw std::runtime_error("the host has stopped the compiled graph");
}
"""


def _is_static(layout: Any) -> bool:
    """As a weight's gradient or copy is. Another result's sizes may not be known until later."""
    return all(sympy.sympify(number).is_number for number in (*layout.size, *layout.stride, layout.offset))


class _Calls:
    """For one graph, whose nodes are in their final order."""

    def __init__(self, graph: Any, scheduler: Any) -> None:
        self.graph, self.scheduler = graph, scheduler
        self.arguments = {name: i for i, name in enumerate(graph.graph_inputs)}
        self.needed: set[str] = set()
        self.made: list[int] = []  # Results that are complete once the kernels so far have been called.
        self.completed_by: dict[Any, list[int]] = {}
        places = {name: place for place, node in enumerate(scheduler.nodes) for name in self.touched_by(node)}
        memories = [self.memory_of(result) for result in graph.graph_outputs]
        users = Counter(name for names in memories for name in names)
        for i, (result, names) in enumerate(zip(graph.graph_outputs, memories, strict=True)):
            is_own = names and all(name in places and name not in self.arguments and users[name] == 1 for name in names)
            if is_own and not names & graph.constants.keys() and _is_static(result.get_layout()):
                self.completed_by.setdefault(scheduler.nodes[max(map(places.__getitem__, names))], []).append(i)
        graph.wrapper_code.header.splice(_CONNECTION)
        self.tell(_NEEDS_NOTHING, 0)

    def touched_by(self, node: Any) -> set[str]:
        return {self.scheduler.mutation_real_name.get(name, name) for name in node.used_or_aliased_buffer_names()}

    def memory_of(self, result: Any) -> set[str]:
        """Its buffer, and those of which that is a view."""
        names, waiting = set(), [name for name in [result.maybe_get_name()] if name]
        while waiting:
            names.add(name := waiting.pop())
            buffer = self.graph.name_to_buffer.get(name)
            waiting += set(buffer.get_inputs_that_alias_output() if buffer else ()) - names
        return names

    def tell(self, *arguments: object) -> None:
        self.graph.wrapper_code.writeline(f"lockstep_tell({', '.join(map(str, arguments))});")

    def before(self, node: Any) -> None:
        wrapper = self.graph.wrapper_code
        # Generated kernels may wait to be called together, but not past an operator of ATen's.
        if (node.is_extern() or node.is_template()) and (self.made or self.needed):
            self.scheduler.flush()
            for i in self.made:
                result = self.graph.graph_outputs[i]
                self.tell(_HAS_MADE, i, result.codegen_reference(), result.get_name())
                # Inductor would keep until the end whatever a result is a view of.
                for name in sorted(self.memory_of(result) - {result.get_name()}):
                    wrapper.writeline(wrapper.make_buffer_free(self.graph.name_to_buffer[name]))
            if self.needed:
                self.tell(_NEEDS_NOTHING, 0)
            self.made, self.needed = [], set()
        for name in sorted(self.touched_by(node) & self.arguments.keys() - self.needed):
            self.needed.add(name)
            self.tell(_NEEDS, self.arguments[name])
        self.made += self.completed_by.get(node, [])


def calls_to_the_host() -> Any:
    """A context in which to compile."""
    from torch._inductor.scheduler import Scheduler
    from torch._inductor.virtualized import V

    enter_context = Scheduler.enter_context
    calls: dict[Any, _Calls] = {}

    def before_node(scheduler: Any, node: Any) -> None:
        if not hasattr(V.graph, "parent"):  # The branches of torch.cond are graphs of their own.
            if scheduler not in calls:
                calls[scheduler] = _Calls(V.graph, scheduler)
            calls[scheduler].before(node)
        enter_context(scheduler, node)

    return mock.patch.object(Scheduler, "enter_context", before_node)
