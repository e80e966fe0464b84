/* Follows the probed processes through fork, exec, dlopen, code patching and exit.
 *
 * A uprobe serves one process, and only Python can attach one. So a process that has just been
 * forked, or has loaded code, notifies allocations/follower.py and waits here for the reply. A new
 * child has no probe to wait in, so its parent first waits until Python is ready to stop the child
 * with ptrace.
 */

#define SHARES_MEMORY 0x100 /* CLONE_VM */

/* Gives a process a new, empty address space with no inherited blocks. */
static void begin_layer(struct follower_state *follower, struct process *process)
{
	process->layers[0].space = fetch_and_increment(&follower->next_space);
	process->layers[0].until = NA;
	process->layers[0].size_classes = 0;
	process->partitions = 1;
	process->forked_at = 0;
}

/* The tracepoint task_newtask, which runs in the parent. */
int on_probed_fork(void *ctx)
{
	u64 task = CTX_FIELD(ctx, 0), pid = current_pid(), child_pid = task_id(task);
	struct process *parent = processes.lookup(&pid), child = {};
	struct follower_state *follower = get_follower();

	if (!parent || !follower || !follower->follows_children || task != group_leader(task))
		return 0;
	begin_layer(follower, &child);
	child.code_changed_at = parent->code_changed_at;
	child.arena_freed_at = parent->arena_freed_at;
	child.stage = STAGE_UNPROBED;
	if (parent->stage == STAGE_TRACKED && !(CTX_FIELD(ctx, 8) & SHARES_MEMORY)) {
#pragma unroll
		for (int i = 1; i < MAX_LAYERS; i++)
			__builtin_memcpy(&child.layers[i], &parent->layers[i - 1], sizeof(struct layer));
		child.layers[1].until = parent->forked_at = bpf_ktime_get_ns();
		/* A parent that inherited nothing searches only its live blocks, but its child must
		 * also search the parent's tombstones. */
		child.partitions = 2 + (parent->partitions == 1 ? 2 : parent->partitions);
		if (child.partitions > 2 * MAX_LAYERS)
			child.partitions = 2 * MAX_LAYERS;
	}
	if (processes.update(&child_pid, &child) || notify(child_pid, NOTIFY_NEW_CHILD, 0, 0))
		ADD(follower->untracked_processes, 1);
	return 0;
}

/* The tracepoint sched_process_exec. */
int on_probed_exec(void *ctx)
{
	u64 pid = current_pid(), thread = bpf_get_current_pid_tgid();
	struct process *process = processes.lookup(&pid);
	struct follower_state *follower = get_follower();

	if (!process || !follower)
		return 0;
	probed_threads.delete(&thread);
	begin_layer(follower, process);
	process->code_changed_at = bpf_ktime_get_ns();
	process->stage = STAGE_TRACKED;
	notify(pid, NOTIFY_LOADED, 0, 0);
	return 0;
}

/* The tracepoint sched_process_exit, which fires for each thread. */
int on_probed_exit(void *ctx)
{
	u64 pid = current_pid(), thread = bpf_get_current_pid_tgid(), task = bpf_get_current_task();
	struct process *process = processes.lookup(&pid);
	struct probe_counts *counts = this_cpu_probe_counts();
	struct follower_state *follower = get_follower();

	if (!process || !counts || !follower)
		return 0;
	probed_threads.delete(&thread);
	if (!read_kernel_u32(read_kernel_u64(task + OFFSET(task_struct, signal)) + OFFSET(signal_struct, live))) {
		/* A child that has its probes can be killed before its first instruction. */
		if (!probed_code.lookup(&pid))
			check_for_late_child(process, counts);
		if (!processes.delete(&pid))
			notify(pid, NOTIFY_EXITED, 0, 0);
	} else if (task == group_leader(task) && !follower->probes_outlive_leader) {
		/* Perf-event probes end with the main thread, so frees go unseen from now on. */
		process->stage = STAGE_IGNORED;
	}
	return 0;
}

/* Whether the range that is passed to mprotect overlaps code that has probes. */
static bool reprotects_probed_code(void *ctx, u64 pid)
{
	struct probed_code *code = probed_code.lookup(&pid);
	u64 start = REGISTER(ctx, ARGUMENT_1), end = start + REGISTER(ctx, ARGUMENT_2);

#pragma unroll
	for (int i = 0; i < MAX_PROBED_RANGES; i++) {
		if (code && start < code->ends[i] && end > code->starts[i])
			return true;
	}
	return false;
}

/* A sleepable uprobe on the functions that change a process or its code. The cookie is one of the
 * NOTIFY_ events, which allocations/tables.py describes. */
int on_process_hook(void *ctx)
{
	u64 pid = current_pid(), event = attach_cookie(ctx);
	struct process *process = processes.lookup(&pid);
	struct probe_counts *counts = this_cpu_probe_counts();
	struct follower_state *follower = get_follower();

	if (!process || !counts || !follower || process->stage == STAGE_IGNORED)
		return 0;
	if (event == NOTIFY_PATCHING) {
		/* The patch is not written yet, so the code is compared at the next chance. */
		if (reprotects_probed_code(ctx, pid))
			process->may_be_patched = 1;
		return 0;
	}
	if (event == NOTIFY_EXITED) {
		/* This is the last moment at which Python can read the process's code and files. */
		check_for_late_child(process, counts);
		catch_up(ctx, follower, process, true);
		return 0;
	}
	if (event == NOTIFY_FORKING) {
		check_for_late_child(process, counts);
		if (!follower->follows_children || !follower->may_hold)
			return 0;
	} else if (event == NOTIFY_FORKED && process->stage != STAGE_UNPROBED) {
		notify(pid, NOTIFY_FORKED, 0, 0);
		return 0;
	} else if (event == NOTIFY_FORKED) {
		event = NOTIFY_NEW_CHILD;
	} else if (event == NOTIFY_LOADED) {
		process->code_changed_at = bpf_ktime_get_ns();
	}

	u64 reply = notify_and_wait(ctx, follower, event);

	/* Reloading the cookie lets the verifier merge the paths that led here. */
	if (reply == NA && attach_cookie(ctx) == NOTIFY_LOADED)
		ADD(counts->late_loads, 1);
	if (reply == 1 && attach_cookie(ctx) == NOTIFY_FORKED)
		process->stage = STAGE_TRACKED;
	return 0;
}
