"""A program that is loaded and ready to run: what all the runners of one model share."""

from itertools import accumulate

import numpy as np

from graphkiln.ir import abi
from graphkiln.ir.plan import ALIGNMENT, Place, Program
from graphkiln.runtime.loader import Library
from graphkiln.runtime.memory import address, aligned_copy
from graphkiln.runtime.pool import load_walker


class Executable:
    def __init__(self, program: Program, threads: int) -> None:
        self.plan = plan = program.plan
        self.threads = threads
        self.inputs, self.outputs = plan.specs(Place.INPUT), plan.specs(Place.OUTPUT)
        self.data = {
            number: array if array.flags.c_contiguous and address(array) % ALIGNMENT == 0 else aligned_copy(array)
            for number, array in program.data.items()
        }
        self.walker = load_walker(program.binaries[abi.WALKER])
        self._library = Library(program.binaries[name] for name in plan.kernels)

        # A frame holds each buffer's address and then each distinct length. A step's slots are positions in it.
        lengths = dict.fromkeys(length for step in plan.steps for length in step.lengths)
        self.length_slots = {length: abi.VALUES + len(plan.buffers) + n for n, length in enumerate(lengths)}
        self.frame_words = abi.VALUES + len(plan.buffers) + len(lengths)
        slots = [
            [*(abi.VALUES + number for number in step.buffers), *(self.length_slots[n] for n in step.lengths)]
            for step in plan.steps
        ]
        self._slots = np.array([slot for step in slots for slot in step], np.int64)

        self.step_table = np.zeros((len(plan.steps), abi.STEP_WORDS), np.int64)  # A runner's copy adds the tasks.
        entries = {name: self._library.address(name) for name in plan.kernels}
        self.step_table[:, abi.ENTRY] = [entries[step.kernel] for step in plan.steps]
        self.step_table[:, abi.SLOTS] = list(accumulate((8 * len(s) for s in slots), initial=address(self._slots)))[:-1]
