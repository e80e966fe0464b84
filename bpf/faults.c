/* The faults source. Each completed page fault is a sample. To time faults, a second event runs
 * on_fault_start() as each one begins. */

#define START_SLOTS (NEED_local_weight ? 1 << 14 : 1)

/* The start of a fault in progress, in a table that is indexed by thread id modulo its size.
 *
 * A fault that ends in a signal leaves its entry behind, and the thread's next fault overwrites it.
 * If two threads share a slot and fault at once, a duration is lost but is never attributed to the
 * wrong fault.
 */
struct fault_start {
	u64 thread, addr, time;
	u64 rest_of_cache_line[5];
};

BPF_ARRAY(fault_starts, struct fault_start, START_SLOTS);

static struct fault_start *start_slot(u64 thread)
{
	u32 slot = thread % START_SLOTS;

	return fault_starts.lookup(&slot);
}

int on_fault_start(void *ctx)
{
	if (!NEED_local_weight)
		return 0;

	u64 thread = bpf_get_current_pid_tgid();
	struct fault_start *start = start_slot(thread);

	if (start) {
		ONCE(start->thread) = thread;
		ONCE(start->addr) = CTX_FIELD(ctx, SAMPLE_ADDRESS);
		ONCE(start->time) = bpf_ktime_get_ns();
	}
	return 0;
}

static enum disposition read_access(struct invocation *inv, struct sample *s)
{
	s->addr = CTX_FIELD(inv->ctx, SAMPLE_ADDRESS);
	if (!NEED_local_weight)
		return COUNTED;

	u64 thread = bpf_get_current_pid_tgid();
	struct fault_start *start = start_slot(thread);

	if (start) {
		u64 start_time = ONCE(start->time);

		if (ONCE(start->addr) == s->addr && ONCE(start->thread) == thread &&
		    start_time < s->time)
			s->local_weight = s->time - start_time;
	}
	return COUNTED;
}
