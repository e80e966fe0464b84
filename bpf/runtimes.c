/* Passes a sample in a language runtime on to that runtime's own BPF program.
 *
 * The sample is stored as usual, with an id in runtime_code and runtime_data. The runtime's program
 * (runtime_main.c) then sends a message with the same id, and runtimes/results.py joins the two.
 * Until Python has found a runtime in some process, all of this costs one test.
 */

#define NEEDS_RUNTIMES (NEED_runtime_code || NEED_runtime_data)
#define CS_OF_64_BIT_USER_CODE 0x33

SHARED_ARRAY(runtime_processes, struct runtime_process, NEEDS_RUNTIMES ? PROCESS_SLOTS : 1);
BPF_PERCPU_ARRAY(runtime_requests, struct runtime_request, 1);
BPF_PROG_ARRAY(runtime_programs, RUNTIMES);

/* A hash of addresses that an exec chooses and a fork keeps. runtimes/programs.py must match. */
static u64 exec_key(void)
{
	u64 mm = read_kernel_u64(bpf_get_current_task() + OFFSET(task_struct, mm));
	u64 key = hash_combine(0, read_kernel_u64(mm + OFFSET(mm_struct, start_code)));

	key = hash_combine(key, read_kernel_u64(mm + OFFSET(mm_struct, start_stack)));
	return hash_combine(key, read_kernel_u64(mm + OFFSET(mm_struct, start_brk)));
}

/* Give the sample an id if it is in the user code of a process that runs a known runtime. */
static void find_runtime(struct invocation *inv, struct sample *s)
{
	if (!NEEDS_RUNTIMES || !inv->control->has_runtimes ||
	    (u16)CTX_FIELD(inv->ctx, OFFSET(pt_regs, cs)) != CS_OF_64_BIT_USER_CODE)
		return;

	u32 zero = 0;
	struct runtime_request *request = runtime_requests.lookup(&zero);
	u64 key = exec_key();

#pragma nounroll
	for (u32 way = 0; request && key && way < PROCESS_WAYS; way++) {
		u32 slot = key % (PROCESS_SLOTS - PROCESS_WAYS) + way;
		struct runtime_process *process = runtime_processes.lookup(&slot);

		if (process && process->key == key) {
			request->key = key;
			request->slot = slot;
			request->runtime = process->runtime;
			request->id = inv->cpu->runs_started * CPU_LIMIT + s->cpu;
			s->runtime_code = s->runtime_data = request->id;
			return;
		}
	}
}

/* If the sample has an id, continue in its runtime's program, which does not return here. */
static void call_runtime(void *ctx, struct sample *s, enum disposition outcome)
{
	if (!NEEDS_RUNTIMES || s->runtime_code == NA || (outcome != COUNTED && outcome != DEFERRED))
		return;

	u32 zero = 0;
	struct runtime_request *request = runtime_requests.lookup(&zero);

	if (!request)
		return;
	request->pid = s->pid;
	request->ip = s->ip;
	request->addr = s->addr;
	request->wants_code = NEED_runtime_code || s->addr == NA; /* The code may tell the member. */
	request->wants_data = NEED_runtime_data;
	request->is_deferred = outcome == DEFERRED;
	runtime_programs.call(ctx, request->runtime);
}
