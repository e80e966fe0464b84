/* Notices CPUs that need events but have none, for capture/coverage.py to act on. */

/* Runs at the tracepoint sched_switch, which is attached only if some CPUs have no events. Its
 * third argument is the task that runs next. */
int on_switch(void *ctx)
{
	u32 number = bpf_get_smp_processor_id();
	struct cpu_state *cpu = cpu_states.lookup(&number);

	if (!FILTER_BY_ID || !cpu || cpu->has_events || cpu->target_arrival_time)
		return 0;

	u64 next = CTX_FIELD(ctx, 16);

	if (is_member(next, task_id(group_leader(next)), task_id(next)))
		cpu->target_arrival_time = bpf_ktime_get_ns();
	return 0;
}

/* Runs at the tracepoint cpuhp_exit, after each step of bringing a CPU online or offline. */
int on_hotplug(void *ctx)
{
	u32 number = CTX_FIELD(ctx, 0);
	struct cpu_state *cpu = cpu_states.lookup(&number);

	if (cpu)
		cpu->hotplug_time = bpf_ktime_get_ns();
	return 0;
}
