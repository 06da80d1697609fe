"""A recorder of CUDA graphs for machines without a GPU."""


class StandIn:
    """Like a graph, it runs nothing when it captures, and its replay sees only the tensors that it was given."""

    def __init__(self, fault=None, from_capture=1):
        self.fault, self.from_capture, self.captures = fault, from_capture, 0

    def rehearse(self, run):
        run()

    def capture(self, run):
        self.captures += 1
        return self.fault(run) if self.fault and self.captures >= self.from_capture else run

    def reset(self):
        pass
