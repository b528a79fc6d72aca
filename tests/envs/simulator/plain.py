"""The cost model of docs/formats.md in plain Python, on names. It shares no code with the simulator."""

from collections import defaultdict


class Plain:
    def __init__(self, problem, plan):
        self.queues_links = problem.cluster.transfers == "links"
        self.graph, self.cluster, self.stages = problem.graph, problem.cluster, plan.stages
        self.objective = problem.objective
        self.ops = {op.name: op for op in self.graph.ops}
        self.made_in = {x: i for i, stage in enumerate(self.stages) for x in self.tensors(stage, "outputs")}
        self.load = defaultdict(float)
        self.starts, self.ends = [], []
        self.arrived, self.link_free, self.clock = {}, defaultdict(float), 0.0
        for number, stage in enumerate(self.stages):
            self.run(number, stage)
        self.latency = max(self.ends)

    def tensors(self, stage, side):
        return list(dict.fromkeys(x for op in stage.ops for x in getattr(self.ops[op], side)))

    def copy_time(self, tensor, source, target):
        link = self.cluster.pairs.get((source, target), self.cluster.link)
        return link.latency + self.graph.tensors[tensor].nbytes / link.bandwidth

    def run(self, number, stage):
        device, host = self.cluster.device(stage.device), self.cluster.host
        sequential = self.cluster.execution == "sequential"
        length = (device.launch or 0) + sum(self.ops[op].seconds / device.speed for op in stage.ops)
        outside = [x for x in self.tensors(stage, "inputs") if self.made_in.get(x) != number]
        if self.cluster.transfers == "host" and stage.device != host:
            read_later = {x for later in self.stages[number + 1 :] for x in self.tensors(later, "inputs")}
            length += sum(self.copy_time(x, host, stage.device) for x in outside)
            sent = read_later.intersection(self.tensors(stage, "outputs"))
            length += sum(self.copy_time(x, stage.device, host) for x in sent)

        waits = [0.0]
        for x in sorted((x for x in outside if x in self.made_in), key=lambda x: self.ends[self.made_in[x]]):
            made, link = self.ends[self.made_in[x]], (self.stages[self.made_in[x]].device, stage.device)
            if self.cluster.transfers != "host" and link[0] != link[1] and (x, link) not in self.arrived:
                leaves = self.clock if sequential else max(made, self.link_free[link] * self.queues_links)
                self.arrived[x, link] = self.link_free[link] = leaves + self.copy_time(x, *link)
                self.load[link] += self.copy_time(x, *link) * self.queues_links
                self.clock = max(self.clock, self.arrived[x, link])
            waits.append(self.arrived.get((x, link), made))
        for earlier, end in zip(self.stages, self.ends, strict=False):
            other = self.cluster.device(earlier.device)
            if not device.parallel if other is device else set(other.cores) & set(device.cores):
                waits.append(end)
        self.starts.append(self.clock if sequential else max(waits))
        self.ends.append(self.starts[-1] + length)
        self.clock = max(self.clock, self.ends[-1])
        for resource in (stage.device, *device.cores):
            self.load[resource] += length

    @property
    def period(self):
        return self.latency if self.cluster.execution == "sequential" else max(self.load.values())

    @property
    def in_flight(self):
        used = [self.cluster.device(stage.device) for stage in self.stages]
        lanes = len({min(device.cores) if device.cores else device.name for device in used})
        waits = self.cluster.execution == "sequential" or any(op.state_bytes for op in self.graph.ops)
        return 1 if waits or lanes == 1 or self.objective == "latency" else 2 * lanes

    def border_bytes(self, device):
        inputs = [{*self.tensors(s, "inputs")} - {*self.tensors(s, "outputs")} for s in self.stages]
        wanted, border = set(self.graph.outputs).union(*inputs), set()
        for stage, entering in zip(self.stages, inputs, strict=True):
            if stage.device == device:
                border |= entering | wanted.intersection(self.tensors(stage, "outputs"))
        return sum(self.graph.tensors[x].nbytes for x in border)

    def peak_memory(self, device):
        mine = [stage for stage in self.stages if stage.device == device]
        steps = [(self.ops[op], stage) for stage in mine for op in stage.ops]
        weights = {weight for op, _ in steps for weight in op.weights}
        resident = sum(self.graph.weights[w] for w in weights) + sum(op.state_bytes for op, _ in steps)
        read_elsewhere = {x for s in self.stages if s.device != device for x in self.tensors(s, "inputs")}
        live = [0] * len(steps)
        for x, tensor in self.graph.tensors.items():
            held = [i for i, (op, _) in enumerate(steps) if x in op.inputs + op.outputs]
            if held:
                op, stage = steps[held[0]]
                whole_stage = [i for i, (_, other) in enumerate(steps) if other is stage]
                if x not in op.outputs:
                    held.append(whole_stage[0])
                elif x in read_elsewhere or x in self.graph.outputs:
                    held.append(whole_stage[-1])
                for i in range(min(held), max(held) + 1):
                    live[i] += tensor.nbytes
        return resident + max(live, default=0) + (self.in_flight - 1) * self.border_bytes(device)
