"""A fork-join pool of POSIX threads that block on a semaphore when idle, and `parallel_for`, which runs tasks on it."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import int64

from runtime.backends.cpu.compiler import MutableArray, entry_point, inline_kernel, kernel, struct

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_TASK_FUNCTION = ir.FunctionType(ir.VoidType(), [_I64, _I64, _I64])  # task index, thread index, address of arguments

# The state is an int64 array. These are its indices.
_OWNER_PID = 0  # the process that has acquired the pool, or 0
_WORKER_PID = 1  # the process that started the workers. They do not exist in a forked child
_WORKER_COUNT = 2
_TASK_FUNCTION_ADDRESS = 3  # 0 tells the workers to exit
_TASK_ARGUMENTS_ADDRESS = 4
_TASK_COUNT = 5
_NEXT_TASK_INDEX = 6
_NEXT_THREAD_INDEX = 7
_START_SEMAPHORE = 8  # a sem_t, of at most 64 bytes
_DONE_SEMAPHORE = 16
_THREAD_IDS = 24

MAX_THREAD_COUNT = 256
STATE_SIZE = _THREAD_IDS + MAX_THREAD_COUNT
_JOIN_POLL_COUNT = 8000  # some tens of microseconds: the last task usually ends sooner than a blocked thread wakes up


@struct
class ThreadPool:
    """`state` starts as zeros, and stays allocated until `stop_workers` returns. `thread_count` includes the caller."""

    state: MutableArray(int64, STATE_SIZE)
    thread_count: int64


def _get_word_pointer(builder, state_address, index):
    return builder.gep(builder.inttoptr(state_address, _I64.as_pointer()), [index])


@intrinsic
def _load_word(typing_context, state_address, index):
    def generate(context, builder, signature, arguments):
        return builder.load_atomic(_get_word_pointer(builder, *arguments), "seq_cst", 8)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _increment_word(typing_context, state_address, index):
    """Atomically add 1, and return the previous value."""

    def generate(context, builder, signature, arguments):
        return builder.atomic_rmw("add", _get_word_pointer(builder, *arguments), _I64(1), "seq_cst")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _exchange_word(typing_context, state_address, index, value):
    """Atomically store `value`, and return the previous value."""

    def generate(context, builder, signature, arguments):
        return builder.atomic_rmw("xchg", _get_word_pointer(builder, *arguments[:2]), arguments[2], "seq_cst")

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def _call_libc(typing_context, name, arguments):
    """Call the C function `name`, which takes a tuple of integers and addresses in registers, and returns an int."""
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(context, builder, signature, operands):
        words = zip(cgutils.unpack_tuple(builder, operands[1], len(arguments)), arguments, strict=True)
        words = [context.cast(builder, word, word_type, types.int64) for word, word_type in words]
        function_type = ir.FunctionType(_I32, [_I64] * len(words))
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name.literal_value), words)

    return types.int32(name, arguments), generate


@intrinsic
def _call_task(typing_context, function_address, task_index, thread_index, arguments_address):
    def generate(context, builder, signature, arguments):
        builder.call(builder.inttoptr(arguments[0], _TASK_FUNCTION.as_pointer()), arguments[1:])
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64, types.int64), generate


def _define_callback(context, builder, dispatcher, argument_types, function_type, emit_arguments):
    """Return the address of a new C function that calls `dispatcher` with `emit_arguments(builder, parameters)`."""
    dispatcher.compile(argument_types)
    compiled = dispatcher.overloads[argument_types]
    context.add_linking_libs([compiled.library])
    callback = ir.Function(builder.module, function_type, builder.module.get_unique_name("callback"))
    callback.linkage = "internal"
    body = ir.IRBuilder(callback.append_basic_block())
    context.call_internal_no_propagate(body, compiled.fndesc, compiled.signature, emit_arguments(body, callback.args))
    body.ret_void()
    return builder.ptrtoint(callback, _I64)


@intrinsic
def _bind_task(typing_context, task, arguments):
    """Return the address of a _TASK_FUNCTION that calls `task`, and that of a copy of `arguments` on the stack."""
    argument_types = (types.int64, types.int64, *map(types.unliteral, arguments))
    task.dispatcher.compile(argument_types)
    result_type = types.UniTuple(types.int64, 2)

    def generate(context, builder, signature, operands):
        stored = cgutils.alloca_once_value(builder, operands[1])

        def emit_arguments(body, parameters):
            loaded = body.load(body.inttoptr(parameters[2], stored.type))
            return [*parameters[:2], *cgutils.unpack_tuple(body, loaded, len(arguments))]

        address = _define_callback(context, builder, task.dispatcher, argument_types, _TASK_FUNCTION, emit_arguments)
        return context.make_tuple(builder, result_type, [address, builder.ptrtoint(stored, _I64)])

    return result_type(task, arguments), generate


@intrinsic
def _get_worker_address(typing_context):
    """Return the address of the start routine of a worker thread."""

    def generate(context, builder, signature, operands):
        function_type = ir.FunctionType(ir.VoidType(), [_I64])
        return _define_callback(context, builder, _run_worker, (types.int64,), function_type, lambda _, values: values)

    return types.int64(), generate


@inline_kernel
def _call_semaphore(name, state_address, index):
    return _call_libc(name, (state_address + 8 * index,))


@inline_kernel
def _wait_for_semaphore(state_address, index):
    while _call_semaphore("sem_wait", state_address, index) != 0:  # a signal handler interrupted it
        pass


@kernel
def _run_pending_tasks(state_address, thread_index):
    function_address = _load_word(state_address, _TASK_FUNCTION_ADDRESS)
    arguments_address = _load_word(state_address, _TASK_ARGUMENTS_ADDRESS)
    task_count = _load_word(state_address, _TASK_COUNT)
    task_index = _increment_word(state_address, _NEXT_TASK_INDEX)
    while task_index < task_count:
        _call_task(function_address, task_index, thread_index, arguments_address)
        task_index = _increment_word(state_address, _NEXT_TASK_INDEX)


@kernel
def _run_worker(state_address):
    while True:
        _wait_for_semaphore(state_address, _START_SEMAPHORE)
        if _load_word(state_address, _TASK_FUNCTION_ADDRESS) == 0:
            return
        _run_pending_tasks(state_address, _increment_word(state_address, _NEXT_THREAD_INDEX))
        _call_semaphore("sem_post", state_address, _DONE_SEMAPHORE)


@kernel
def _start_workers(pool, process_id):
    """Start as many of the workers as the system allows."""
    state_address = int64(pool.state.ctypes.data)
    _call_libc("sem_init", (state_address + 8 * _START_SEMAPHORE, 0, 0))
    _call_libc("sem_init", (state_address + 8 * _DONE_SEMAPHORE, 0, 0))
    worker_count = 0
    while worker_count < min(pool.thread_count, MAX_THREAD_COUNT) - 1:
        id_address = state_address + 8 * (_THREAD_IDS + worker_count)
        if _call_libc("pthread_create", (id_address, 0, _get_worker_address(), state_address)) != 0:
            break
        worker_count += 1
    pool.state[_WORKER_COUNT] = worker_count
    pool.state[_WORKER_PID] = process_id


@entry_point
def run_tasks(pool: ThreadPool, function_address: int64, arguments_address: int64, task_count: int64) -> None:
    """Run the tasks that `parallel_for` has bound, and return when all have finished."""
    state = pool.state
    state_address = int64(state.ctypes.data)
    is_parallel = pool.thread_count > 1 and task_count > 1
    process_id = int64(_call_libc("getpid", ())) if is_parallel else 0
    # The lock holds a process ID, so a child that was forked while it was held can still acquire it.
    if not is_parallel or _exchange_word(state_address, _OWNER_PID, process_id) == process_id:
        for task_index in range(task_count):
            _call_task(function_address, task_index, 0, arguments_address)
        return

    if state[_WORKER_PID] != process_id:
        _start_workers(pool, process_id)
    state[_TASK_FUNCTION_ADDRESS] = function_address
    state[_TASK_ARGUMENTS_ADDRESS] = arguments_address
    state[_TASK_COUNT] = task_count
    state[_NEXT_TASK_INDEX] = 0
    state[_NEXT_THREAD_INDEX] = 1
    pending_count = min(state[_WORKER_COUNT], task_count - 1)
    for _ in range(pending_count):
        _call_semaphore("sem_post", state_address, _START_SEMAPHORE)
    _run_pending_tasks(state_address, int64(0))

    # Take back the requests of workers that have not woken up yet, and wait only for the others.
    while pending_count > 0 and _call_semaphore("sem_trywait", state_address, _START_SEMAPHORE) == 0:
        pending_count -= 1
    poll_count = 0
    while pending_count > 0 and poll_count < _JOIN_POLL_COUNT:
        pending_count -= _call_semaphore("sem_trywait", state_address, _DONE_SEMAPHORE) == 0
        poll_count += 1
    for _ in range(pending_count):
        _wait_for_semaphore(state_address, _DONE_SEMAPHORE)
    _exchange_word(state_address, _OWNER_PID, 0)


@entry_point
def stop_workers(pool: ThreadPool) -> None:
    """Make the workers exit, and join them. No other call may be using `pool`."""
    state = pool.state
    state_address = int64(state.ctypes.data)
    if state[_WORKER_PID] != _call_libc("getpid", ()):
        return
    state[_TASK_FUNCTION_ADDRESS] = 0
    for _ in range(state[_WORKER_COUNT]):
        _call_semaphore("sem_post", state_address, _START_SEMAPHORE)
    for index in range(state[_WORKER_COUNT]):
        _call_libc("pthread_join", (state[_THREAD_IDS + index], 0))
    state[_WORKER_PID] = 0


@inline_kernel
def parallel_for(pool, task, task_count, arguments):
    """Call the kernel `task(task_index, thread_index, *arguments)` for each index below `task_count`.

    No two tasks of this call run at once with the same `thread_index`, which is below `pool.thread_count`. The caller
    runs tasks too, and runs all of them if another call is using `pool`.
    """
    function_address, arguments_address = _bind_task(task, arguments)
    run_tasks(pool, function_address, arguments_address, task_count)
