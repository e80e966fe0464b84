/* Following the probed processes through fork, exec, dlopen and exit.
 *
 * A uprobe serves one process, and only Python can attach one. So a process that has just been
 * forked, or has loaded code, tells Python and waits here for the answer. A child can do that only
 * once it has a probe, so its parent first waits until Python is ready to catch it.
 */

#define SHARES_MEMORY 0x100 /* CLONE_VM */

BPF_RINGBUF_OUTPUT(lineage_news, NEWS_PAGES);

static long tell(u64 pid, u64 change, u64 ticket)
{
	struct news news = {pid, current_tid(), change, ticket};

	return lineage_news.ringbuf_output(&news, sizeof(news), 0);
}

static void begin_layer(struct lineage *lineage, struct process *process)
{
	process->layers[0].space = fetch_and_increment(&lineage->spaces);
	process->layers[0].until = NA;
	process->layers[0].levels = 0;
	process->shelves = 1;
	process->forked = 0;
}

/* The tracepoint task_newtask, which runs in the parent. */
int on_probed_birth(void *ctx)
{
	u64 task = CTX_FIELD(ctx, 0), pid = current_pid(), child_pid = task_id(task);
	struct process *parent = processes.lookup(&pid), child = {};
	struct lineage *lineage = the_lineage();

	if (!parent || !lineage || !lineage->follows_children || task != group_leader(task))
		return 0;
	begin_layer(lineage, &child);
	child.era = parent->era;
	child.stage = NEWBORN;
	if (parent->stage == WATCHED && !(CTX_FIELD(ctx, 8) & SHARES_MEMORY)) {
#pragma unroll
		for (int i = 1; i < MAX_LAYERS; i++)
			__builtin_memcpy(&child.layers[i], &parent->layers[i - 1], sizeof(struct layer));
		child.layers[1].until = parent->forked = bpf_ktime_get_ns();
		/* A process with no ancestors searches one shelf, but its children need both. */
		child.shelves = 2 + (parent->shelves == 1 ? 2 : parent->shelves);
		if (child.shelves > 2 * MAX_LAYERS)
			child.shelves = 2 * MAX_LAYERS;
	}
	if (processes.update(&child_pid, &child) || tell(child_pid, BORN, 0))
		ADD(lineage->unfollowed, 1);
	return 0;
}

/* The tracepoint sched_process_exec. */
int on_probed_exec(void *ctx)
{
	u64 pid = current_pid(), thread = bpf_get_current_pid_tgid();
	struct process *process = processes.lookup(&pid);
	struct lineage *lineage = the_lineage();

	if (!process || !lineage)
		return 0;
	calls.delete(&thread);
	begin_layer(lineage, process);
	process->era = bpf_ktime_get_ns();
	process->stage = WATCHED;
	tell(pid, LOADED, 0);
	return 0;
}

/* The tracepoint sched_process_exit. */
int on_probed_exit(void *ctx)
{
	u64 pid = current_pid(), thread = bpf_get_current_pid_tgid(), task = bpf_get_current_task();
	struct process *process = processes.lookup(&pid);
	struct probe_counts *counts = own_probe_counts();
	struct lineage *lineage = the_lineage();

	if (!process || !counts || !lineage)
		return 0;
	calls.delete(&thread);
	if (!read_kernel_u32(read_kernel_u64(task + OFFSET(task_struct, signal)) + OFFSET(signal_struct, live))) {
		notice_late_child(process, counts);
		if (!processes.delete(&pid))
			tell(pid, ENDED, 0);
	} else if (task == group_leader(task) && !lineage->outlives_leader) {
		/* The probes belong to the first thread, so frees go unseen from now on. */
		process->stage = IGNORED;
	}
	return 0;
}

/* Returns whether the probes are in place. The answer is twice the ticket, plus 1 if they are. */
static bool wait_for_answer(void *ctx, struct probe_counts *counts, u64 pid, u64 change)
{
	struct lineage *lineage = the_lineage();

	if (!lineage)
		return false;

	u64 ticket = fetch_and_increment(&lineage->tickets);
	u64 *answer = &lineage->answers[ticket % MAX_WAITING];

	if (!tell(pid, change, ticket))
		hold_until(lineage, answer, 2 * ticket, REGISTER(ctx, STACK_POINTER));
	if (ONCE(*answer) < 2 * ticket && attach_cookie(ctx) == LOADED)
		ADD(counts->late_loads, 1);
	return ONCE(*answer) == 2 * ticket + 1;
}

/* A sleepable uprobe: where fork and its like begin, where fork ends, and where the dynamic linker
 * has mapped or unmapped code. The cookie says which. */
int on_turning_point(void *ctx)
{
	u64 pid = current_pid(), change = attach_cookie(ctx);
	struct process *process = processes.lookup(&pid);
	struct probe_counts *counts = own_probe_counts();
	struct lineage *lineage = the_lineage();

	if (!process || !counts || !lineage || process->stage == IGNORED)
		return 0;
	if (change == FORKING) {
		notice_late_child(process, counts);
		if (!lineage->follows_children || !lineage->may_wait)
			return 0;
	} else if (change == FORKED && process->stage != NEWBORN) {
		tell(pid, FORKED, 0);
		return 0;
	} else if (change == FORKED) {
		change = BORN;
	} else if (change == LOADED) {
		process->era = bpf_ktime_get_ns();
	}
	/* The cookie is read again, so that the verifier forgets which change led here. */
	if (wait_for_answer(ctx, counts, pid, change) && attach_cookie(ctx) == FORKED)
		process->stage = WATCHED;
	return 0;
}
