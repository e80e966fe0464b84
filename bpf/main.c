/* The entry point: read a sample's fields, filter it, store it, and account for it.
 *
 * read_access() comes from the source's file, such as faults.c, and returns COUNTED to continue.
 * store_sample() comes from count.c, which aggregates in the kernel, or from emit.c, which sends
 * every sample to Python.
 */

/* READ_FIELDS has one READ for each field of the field table that has a `read` expression. */
#define READ(field, expression) \
	if (NEED_##field && s->field == NA) \
	s->field = (expression)

/* Defined in blocks.c, which is compiled only when the run tracks allocations. */
static void read_block(struct sample *s);

/* Fill in the sample, and return what became of it. */
static enum disposition process_sample(struct invocation *inv, struct sample *s)
{
	if (!is_target(inv, s))
		return FILTERED;

	READ_FIELDS;
	count_thread_sample(s);
	s->cpu_node = inv->cpu->node;
	if (READS_SAMPLE_DATA)
		inv->data = SAMPLE_DATA(inv->ctx);
	find_runtime(inv, s);

	enum disposition outcome = read_access(inv, s);

	if (outcome != COUNTED)
		return outcome;
	read_pages(inv, s);
	read_folio(inv, s);
	if (NEED_alloc_size)
		read_block(s);
	if (!(FILTER))
		return FILTERED;
	probe(inv, s);
	report_thread_samples(s);
	read_stack(inv, s);
	return store_sample(inv, s);
}

/* A sample normally lives on the 512-byte BPF stack, where the compiler drops its unused members. A
 * source with a side channel sends all of them, and a wide key uses many. The sample is then kept
 * here instead. */
BPF_PERCPU_ARRAY(whole_samples, struct sample, 1);

/* program.py generates a function on_event_N for each event, which calls this. */
static int on_sample(void *ctx, u64 event)
{
	bool non_target = is_non_target_task(), throttled = MAY_THROTTLE && is_throttled(ctx);

	/* A sample of another task is not accounted for. But if it throttles the event, the target
	 * loses samples too, so that is counted. */
	if (non_target && !throttled)
		return 0;

	u32 zero = 0, cpu = bpf_get_smp_processor_id();
	struct invocation inv = {ctx, event, 0, controls.lookup(&zero), cpu_states.lookup(&cpu)};
	struct sample on_stack, *s = IS_WIDE ? whole_samples.lookup(&zero) : &on_stack;
	enum disposition outcome = FILTERED;

	if (!inv.control || !inv.cpu || !s)
		return 0;
	__builtin_memset(s, 0xff, sizeof(*s));
	s->cpu = cpu;

	/* Counts and rows are double-buffered. Python switches buffers, then waits until every
	 * invocation that had started has finished. Both increments are barriers: we are marked as
	 * started before we read which buffer is active, and our writes complete before we are
	 * marked as finished. */
	fetch_and_increment(&inv.cpu->runs_started);
	inv.buffer = ONCE(inv.control->buffer) & 1;
	inv.counts = &inv.cpu->counts[inv.buffer];
	if (throttled)
		inv.counts->throttled++;
	if (!non_target && !is_duplicate(&inv)) {
		inv.counts->seen++;
		outcome = process_sample(&inv, s);
		inv.counts->dispositions[outcome]++;
	}
	fetch_and_increment(&inv.cpu->runs_finished);
	call_runtime(ctx, s, outcome);
	return 0;
}
