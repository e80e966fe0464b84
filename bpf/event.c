/* Reads properties of the perf event that triggered the sample, from its struct perf_event. */

#define MAX_EVENTS_ON_THREAD 48
#define EVENT_ACTIVE 1

/* The event that memtrace opened. `event` is either that or an inherited copy of it. */
static u64 parent_event(u64 event)
{
	return read_kernel_u64(event + OFFSET(perf_event, parent)) ?: event;
}

static u64 event_id(void *ctx)
{
	return read_kernel_u64(parent_event(PERF_EVENT(ctx)) + OFFSET(perf_event, id));
}

/* Just before the last sample that it allows in a tick, the kernel sets hw.interrupts to
 * MAX_INTERRUPTS to mark the event as throttled. */
static bool is_throttled(void *ctx)
{
	u64 hw = PERF_EVENT(ctx) + OFFSET(perf_event, hw);

	return read_kernel_u64(hw + OFFSET(hw_perf_event, interrupts)) == ~0ULL;
}

static u64 program_of(u64 event)
{
	return read_kernel_u64(event + OFFSET(perf_event, prog));
}

static u64 config_of(u64 event)
{
	return read_kernel_u64(event + OFFSET(perf_event, attr) + OFFSET(perf_event_attr, config));
}

/* Whether another copy of this event on the same thread will report the sample.
 *
 * A thread that is created while memtrace attaches gets events of its own, and may also have
 * inherited its parent's, with or without the BPF program. This walks the thread's event list. Of
 * the active copies, the first that has the program takes the sample. It counts the others as
 * duplicates, because the kernel's counters for them include this occurrence too.
 */
static bool is_duplicate(struct invocation *inv)
{
	if (!MAY_DUPLICATE || !inv->control->may_duplicate)
		return false;

	u64 self = PERF_EVENT(inv->ctx), program = program_of(self), config = config_of(self);
	u64 context = read_kernel_u64(self + OFFSET(perf_event, ctx));
	u64 head = context + OFFSET(perf_event_context, event_list);
	u64 link = read_kernel_u64(head), first = 0, duplicates = 0;

#pragma nounroll
	for (int i = 0; i < MAX_EVENTS_ON_THREAD && link != head; i++, link = read_kernel_u64(link)) {
		u64 event = link - OFFSET(perf_event, event_entry);

		if (config_of(event) != config || program_of(parent_event(event)) != program ||
		    read_kernel_u32(event + OFFSET(perf_event, state)) != EVENT_ACTIVE)
			continue;
		if (!first && program_of(event))
			first = event;
		if (first && first != self)
			return true;
		/* Add 1 unless event == self. With a branch, the verifier would explore every
		 * possible count. */
		duplicates += (event ^ self | -(event ^ self)) >> 63;
	}
	inv->counts->duplicates += duplicates;
	return false;
}
