/* Reports the target's processes that a signal kills to capture/target/fatal_signals.py.
 *
 * Only a process's parent can wait for its exit status, and memtrace is not the parent of a -p
 * target or of a command's children. So the status is read from the task as it exits.
 */

#define TERMINATING_SIGNAL(status) ((status) & 0x7f) /* WTERMSIG */
#define SIGNAL_GROUP_EXIT 4 /* in signal_struct.flags: the whole process is exiting */

SHARED_ARRAY(killed_processes, struct killed_process, KILLED_SLOTS);

/* Runs at the tracepoint sched_process_exit, in each thread that exits. */
int on_task_exit(void *ctx)
{
	u64 task = bpf_get_current_task(), comm[2], process_comm[2];
	u32 status = read_kernel_u32(task + OFFSET(task_struct, exit_code));
	u32 signal = TERMINATING_SIGNAL(status), zero = 0;
	struct control *control = controls.lookup(&zero);

	if (!signal || !control)
		return 0;

	u64 shared = read_kernel_u64(task + OFFSET(task_struct, signal));
	u32 pid = current_pid();

	/* seccomp can kill a single thread. When a process dies, one report is enough. */
	if (!(read_kernel_u32(shared + OFFSET(signal_struct, flags)) & SIGNAL_GROUP_EXIT) || !pid ||
	    control->last_killed_pid == pid)
		return 0;
	read_comm(task, comm);
	read_comm(group_leader(task), process_comm);
	if (TARGET_HAS_IDS && !is_member(task, pid, current_tid()))
		return 0;
	if (!matches_comm_and_cgroup(comm, process_comm))
		return 0;
	control->last_killed_pid = pid;

	u32 slot = fetch_and_increment(&control->killed_count) % KILLED_SLOTS;
	struct killed_process *killed = killed_processes.lookup(&slot);

	if (killed) {
		killed->pid = pid;
		killed->signal = signal;
		killed->comm[0] = process_comm[0];
		killed->comm[1] = process_comm[1];
		fetch_and_increment(&killed->is_ready); /* a barrier, so Python sees the rest first */
	}
	return 0;
}
