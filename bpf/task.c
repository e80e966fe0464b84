/* Who was running, and whether they are the target. */

BPF_CGROUP_ARRAY(target_cgroup, 1);

static u64 leader_of(u64 task)
{
	return peek(task + OFFSET(task_struct, group_leader));
}

/* The task's id in our pid namespace; 0 if it is outside. The helper for this fails on tasks of
 * a namespace nested in ours. */
static u32 id_of(u64 task)
{
	if (!IN_PID_NAMESPACE)
		return peek32(task + OFFSET(task_struct, pid));

	u32 zero = 0;
	struct control *control = controls.lookup(&zero);

	if (!control)
		return 0;

	u64 pid = peek(task + OFFSET(task_struct, thread_pid));
	u32 level = peek32(pid + OFFSET(pid, level));

#pragma nounroll
	for (u32 i = 1; i <= 32 && i <= level; i++) {
		u64 upid = pid + OFFSET(pid, numbers) + i * (OFFSET(upid, ns) + sizeof(void *));
		u64 ns = peek(upid + OFFSET(upid, ns)) + OFFSET(pid_namespace, ns);

		if (peek32(ns + OFFSET(ns_common, inum)) == control->pid_namespace)
			return peek32(upid + OFFSET(upid, nr));
	}
	return 0;
}

static u64 current_pid(void)
{
	if (IN_PID_NAMESPACE)
		return id_of(leader_of(bpf_get_current_task()));
	return bpf_get_current_pid_tgid() >> 32;
}

static u64 current_tid(void)
{
	return IN_PID_NAMESPACE ? id_of(bpf_get_current_task()) : (u32)bpf_get_current_pid_tgid();
}

/* A number that differs for a reused pid, whose start is later, and after each exec. */
static u64 current_image(void)
{
	u64 task = bpf_get_current_task();

	return peek(leader_of(task) + OFFSET(task_struct, start_time)) +
	       peek(task + OFFSET(task_struct, self_exec_id));
}

static u64 current_heap_start(void)
{
	u64 mm = peek(bpf_get_current_task() + OFFSET(task_struct, mm));

	return mm ? peek(mm + OFFSET(mm_struct, start_brk)) : NA;
}

/* An upper bound on the process's resident size in bytes, rounded up by at most 1/64 so that it
 * takes few distinct values in a key. The kernel's counters are approximate, since each CPU (before
 * Linux 6.2, each thread) batches its updates, so RSS_SLACK pages are added.
 */
static u64 current_rss_bound(void)
{
	u64 mm = peek(bpf_get_current_task() + OFFSET(task_struct, mm)), pages = RSS_SLACK;

	if (!mm)
		return NA;
#pragma unroll
	for (int i = 0; i < 4; i++)
		if (i != 2) /* MM_SWAPENTS */
			pages += peek(mm + OFFSET(mm_struct, rss_stat) + i * RSS_STRIDE + RSS_COUNT);
	if (HUGETLB_USAGE)
		pages += peek(mm + HUGETLB_USAGE);

	u64 step = power_of_two(pages) >> 6 ?: 1;

	return (pages / step + 1) * step * PAGE_BYTES;
}

static void read_comm(u64 task, u64 *comm)
{
	u64 name[2] = {};

	bpf_probe_read_kernel_str(name, sizeof(name), (void *)task + OFFSET(task_struct, comm));
	comm[0] = name[0];
	comm[1] = name[1];
}

/* Whether the current task, which has these names, passes --comm and --cgroup. */
static bool matches_comm_and_cgroup(u64 *comm, u64 *process_comm)
{
	if (PICKS_BY_COMM && !IS_TARGET_COMM(comm) && !IS_TARGET_COMM(process_comm))
		return false;
	return !PICKS_BY_CGROUP || target_cgroup.check_current_task(0) == 1;
}

/* What this reads on the way stays in the sample. */
static bool is_target(struct hit *hit, struct sample *s)
{
	if (!hit->cpu->wanted)
		return false;
	if (IN_PID_NAMESPACE && (NEED_pid || NEED_tid || EVENTS_PER_CPU)) {
		s->pid = current_pid();
		if (!s->pid)
			return false;
	}
	if (NEED_comm || PICKS_BY_COMM)
		read_comm(bpf_get_current_task(), s->comm);
	if (NEED_process_comm || PICKS_BY_COMM)
		read_comm(leader_of(bpf_get_current_task()), s->process_comm);
	return matches_comm_and_cgroup(s->comm, s->process_comm);
}
