"""The memory that the runtime shares with native code. Everything is a 64-bit word; the constants are word offsets.

A kernel's entry point is `void (frame, slots, task, scratch)`: its i-th argument is `frame[slots[i]]`.
The first word of `scratch` is -1 unless this thread's last task was of the same step, so a kernel can keep work there.
The dispatcher has two: `walk(frame)`, for the thread that called the model, and `serve(queue, worker)`, for the pool's.
"""

from typing import Final

DISPATCHER: Final = "dispatcher"  # Its name among a program's binaries.
MICRO_KERNEL: Final = "micro_"  # How the name of a function starts that kernels call, with its arguments in registers.
LINE: Final = 16  # Words that different threads write are kept this far apart.

# A frame: one runner's view of one run.
STATUS: Final = 0  # 0, CANCELLED, NON_FINITE, or 1 + the number of the check that failed.
BAD_INDEX: Final = 1
SCRATCH: Final = 2
SCRATCH_STRIDE: Final = 3
TRACE: Final = 4  # 0, or the address of [1 + worker, step, 2] start and end times. Row 0 is for whole steps.
TRACE_STRIDE: Final = 5
WIDEST: Final = 6  # The largest team of any step.
STEPS: Final = LINE
N_STEPS: Final = LINE + 1
STEP: Final = LINE + 2  # The step in progress.
POSTED: Final = LINE + 3  # Whether that step's tasks are in a queue.
POOL_QUEUE: Final = LINE + 4
OWN_QUEUE: Final = LINE + 5  # A queue with one worker, for work that is not shared.
CUT: Final = LINE + 6  # That step's. Its kernel reads this.
VALUES: Final = 2 * LINE  # Buffer addresses, then lengths.

CANCELLED: Final = -1
NON_FINITE: Final = -2  # A fast path gives way. See `NonFiniteError`.

# A row of the step table.
ENTRY: Final = 0
SLOTS: Final = 1
TASKS: Final = 2
TEAM: Final = 3  # How many workers share the tasks. Each gets at least one.
CUTS: Final = 4  # Into how many each of the launch's own tasks is cut.
STEP_WORDS: Final = 5

# A row with no entry ends a loop, and uses its other words thus.
FIRST: Final = SLOTS
COUNT: Final = TASKS
ITERATION: Final = TEAM
FLAG: Final = CUTS  # 0, or the frame's word with the address of an int64 that ends the loop if it is 0.

# A task queue: where a step's tasks are posted.
JOB_STEP: Final = 0
JOB_FRAME: Final = 1
JOB_TEAM: Final = 2
POSTS: Final = 3  # Counts the steps.
ON_CALL: Final = 4  # The run's `WIDEST`. Those workers stay awake while steps are posted.
WORKERS: Final = 5
PENDING: Final = LINE
WORKER_QUEUES: Final = 2 * LINE  # One for each worker.

# A worker queue.
RANGE: Final = 0  # Its unclaimed tasks, as `end << 32 | first`.
ASLEEP: Final = 1
MUTEX: Final = LINE  # There is room for any system's `pthread_mutex_t`.
CONDITION: Final = LINE + 8  # A `pthread_cond_t`.
WORKER_QUEUE_WORDS: Final = 2 * LINE

MAX_TASKS: Final = (1 << 31) - 1

# What `walk` returns.
DONE: Final = 0
PAUSED: Final = -1  # It wants another call.
